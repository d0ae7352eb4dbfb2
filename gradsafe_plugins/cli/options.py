"""The commands turn their parsed arguments into settings, a job and a program here, and refuse bad input."""

from __future__ import annotations

import argparse
import itertools
import os
import re
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

from gradsafe_plugins.explanations import SEVERITIES
from gradsafe_plugins.integrations.unedited.process import CheckedProcess
from gradsafe_plugins.job import config
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.job.launch import Program
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.console import show_if_possible
from gradsafe_plugins.report.gate import NEVER

_USAGE = "[options] (script.py | -m module) [args]"
# Many programs have options with these names, so one counts as meant for gradsafe only if its value fits the pattern.
_TELLING_VALUES = {"--report": r".*\.json", "--baseline": r".*\.json", "--ignore": f"({'|'.join(SEVERITIES)})(:.*)?"}


class UsageError(Exception):
    """The command cannot do what was asked. The message is shown without a traceback, and the exit status is 2."""


@contextmanager
def checking_input() -> Iterator[None]:
    """Turn a ValueError, with which the layers below refuse bad input, into a UsageError."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


@checking_input()
def chosen_values(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings and `fail_on`, from the flags that were given and otherwise from pyproject.toml."""
    flags = {name: value for name, value in vars(options).items() if name in config.KEYS}
    project = {} if getattr(options, "no_config", False) else config.project_settings()
    return {"fail_on": NEVER, **config.overridden(project, flags)}


@checking_input()
def job_for(options: argparse.Namespace, programs: Iterable[str]) -> Job:
    """Return a new job, or the outer job that this command runs in. The report must not overwrite the `programs`."""
    values = chosen_values(options)
    if report := values.get("report_path"):
        config.check_report_path(report, programs)
        values["report_path"] = os.path.join(os.getcwd(), report)  # the program may change directory
    if values.get("baseline"):
        values["baseline"] = os.fspath(Baseline.read(values["baseline"]))
    settings = config.settings_among(values)
    settings.check_spares_baseline(settings.report_path, "--no-baseline")
    outer = CheckedProcess.current
    try:
        job = outer.job.nested(settings) if outer and outer.job.awaits_verdict else Job.open(settings)
    except OSError as error:
        raise UsageError(f"cannot make a temporary folder for the job: {error}") from None
    return replace(job, fail_on=values["fail_on"])


def hint_at_late_options(options: argparse.Namespace, words: Sequence[str]) -> None:
    """Warn about gradsafe's flags after the program's name. The program gets them, and may ignore a `--fail-on`."""
    parser = argparse.ArgumentParser()
    config.add_settings(parser)
    ours = {flag: action.dest for action in parser._actions[1:] for flag in action.option_strings}  # past --help
    # Flags after a nested `gradsafe` command belong to that command.
    own = list(itertools.takewhile(lambda word: not re.fullmatch(r"(.*[/\\])?gradsafe(_plugins|\.exe)?", word), words))
    for word, following in zip(own, [*own[1:], ""]):
        flag, _, value = word.partition("=")
        is_unset = flag in ours and not getattr(options, ours[flag], None)
        if is_unset and re.fullmatch(_TELLING_VALUES.get(flag, ".*"), value or following) and not _defines(own, flag):
            show_if_possible(
                f"gradsafe: {flag} comes after the program, so it goes to the program. "
                f"If it is meant for gradsafe, write `gradsafe {options.command} {flag} ...` before the program"
            )


def _defines(words: Sequence[str], flag: str) -> bool:
    """Return whether a script among these words has an option of that name itself."""
    scripts = (Path(word) for word in words if word.endswith((".py", ".sh")) and os.path.isfile(word))
    with suppress(OSError):
        return any(flag.encode() in script.read_bytes() for script in scripts)
    return False


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {_USAGE}"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script [args]",
        help="a script, folder, zip file or module; everything after it is passed on to it",
    )


@checking_input()
def program_from(options: argparse.Namespace) -> Program:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError(f"name what to run: gradsafe {options.command} {_USAGE}")
    program = Program(words[0], tuple(words[1:]), options.is_module)
    program.check()
    return program
