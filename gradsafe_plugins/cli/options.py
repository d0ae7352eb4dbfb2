"""The options and arguments that the commands share, and the job and the program that they describe."""

from __future__ import annotations

import argparse
import itertools
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable, Sequence

from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.explanations import SEVERITIES
from gradsafe_plugins.job import process
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.job.launch import Program
from gradsafe_plugins.job.project import overridden, project_settings, settings_among
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.console import show_if_possible
from gradsafe_plugins.report.gate import LEVELS, NEVER
from gradsafe_plugins.report.storage import check_writable
from gradsafe_plugins.settings import POLICIES, Settings

_USAGE = "[options] (script.py | -m module) [args]"
# Many programs have options of these names, but not with such values.
_TELLING_VALUES = {"--report": r".*\.json", "--baseline": r".*\.json", "--ignore": f"({'|'.join(SEVERITIES)})(:.*)?"}


def add_settings(parser: argparse.ArgumentParser) -> None:
    default = Settings()
    # A flag that is not given leaves no value, so that one that gives the default still wins over pyproject.toml.
    add = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--check-iters",
        type=_count_or_word,
        metavar="N|all",
        help=f"how many iterations to watch (default: {default.check_iters})",
    )
    add(
        "--on-violation",
        choices=POLICIES,
        help="on an error: repair it and keep training, hand over to anomaly mode, stop, or only report it "
        f"(default: {default.on_violation})",
    )
    add("--strict", action="store_true", help="warnings count as errors and stop the run")
    add("--no-strict", dest="strict", action="store_false", help="they do not (the default)")
    add(
        "--ignore",
        action="append",
        metavar="RULE[:PATH[:LINE]]",
        help="silence a rule, everywhere or in one place; can be repeated",
    )
    add("--report", dest="report_path", metavar="FILE", help="write the report to this JSON file")
    add(
        "--max-copy-mb",
        type=float,
        metavar="MB",
        help=f"the most memory that copies of saved tensors may hold at once (default: {default.max_copy_mb})",
    )
    add("--always-on", action="store_true", help="go on checking after the watched iterations (the default)")
    add(
        "--no-always-on",
        dest="always_on",
        action="store_false",
        help="stop checking after the watched iterations, unless they needed a repair",
    )
    add_gate(parser)


def add_gate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the gate", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--fail-on",
        choices=LEVELS,
        help="finish, then exit with 1 if there is such a finding or a worse one, repaired or not, "
        f"if nothing was checked, or if the run was killed or crashed (default: {NEVER})",
    )
    add("--baseline", metavar="REPORT.json", help="this report's findings are still repaired, and fail nothing")
    add("--no-baseline", dest="baseline", action="store_const", const=None, help="use none, as when making a new one")
    add_no_config(parser)


def add_no_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-config", action="store_true", help="do not read [tool.gradsafe] in pyproject.toml")


def chosen_values(options: argparse.Namespace) -> dict[str, Any]:
    """The settings and `fail_on`: those of the flags that were given, and else those of pyproject.toml."""
    flags = {name: value for name, value in vars(options).items() if name in (*Settings.names(), "fail_on")}
    try:
        project = {} if getattr(options, "no_config", False) else project_settings()
    except ValueError as error:
        raise UsageError(str(error)) from None
    return {"fail_on": NEVER, **overridden(project, flags)}


def job_for(options: argparse.Namespace, programs: Iterable[str]) -> Job:
    """A new job, unless this command is itself part of one. `programs` are files that the report must not replace."""
    values = chosen_values(options)
    return replace(_job_with(_settings_from(values, programs)), fail_on=values["fail_on"])


def _settings_from(values: dict[str, Any], programs: Iterable[str]) -> Settings:
    try:
        if report := values.get("report_path"):
            check_writable(report)
            # The program may change directory.
            path = values["report_path"] = os.path.join(os.getcwd(), report)
            if path.endswith(".py") or os.path.realpath(path) in map(os.path.realpath, programs):
                raise ValueError(f"--report {report} would overwrite a program; name a .json file")
        if values.get("baseline"):
            values["baseline"] = os.fspath(Baseline.read(values["baseline"]))
        settings = settings_among(values)
        settings.check_spares_baseline(settings.report_path, "--no-baseline")
    except ValueError as error:
        raise UsageError(str(error)) from None
    return settings


def _job_with(settings: Settings) -> Job:
    follower = process.current()
    if follower is not None and follower.job.awaits_verdict:
        return follower.job.narrowed(settings)
    try:
        return Job.open(settings)
    except OSError as error:
        raise UsageError(f"cannot make a temporary folder for the job: {error}") from None


def hint_at_late_options(options: argparse.Namespace, words: Sequence[str]) -> None:
    """What follows the program goes to it, and one that reads no arguments would drop a `--fail-on` in silence."""
    parser = argparse.ArgumentParser()
    add_settings(parser)
    ours = {flag: action.dest for action in parser._actions[1:] for flag in action.option_strings}  # past --help
    # Those after another `gradsafe` are that one's.
    own = list(itertools.takewhile(lambda word: not re.fullmatch(r"(.*[/\\])?gradsafe(_plugins|\.exe)?", word), words))
    for word, following in zip(own, [*own[1:], ""]):
        flag, _, value = word.partition("=")
        is_unset = flag in ours and not getattr(options, ours[flag], None)
        if is_unset and re.fullmatch(_TELLING_VALUES.get(flag, ".*"), value or following) and not _names(own, flag):
            show_if_possible(
                f"gradsafe: {flag} comes after the program, so it goes to the program. "
                f"If it is meant for gradsafe, write `gradsafe {options.command} {flag} ...` before the program"
            )


def _names(words: Sequence[str], flag: str) -> bool:
    """Whether a script among these words has an option of that name itself."""
    scripts = (Path(word) for word in words if word.endswith((".py", ".sh")) and os.path.isfile(word))
    with suppress(OSError):
        return any(flag.encode() in script.read_bytes() for script in scripts)
    return False


def _count_or_word(text: str) -> int | str:
    """Settings rejects any word but "all", and names the choices."""
    return int(text) if text.isdecimal() else text


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {_USAGE}"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script [args]",
        help="a script, folder, zip file or module; everything after it is passed on to it",
    )


def program_from(options: argparse.Namespace) -> Program:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError(f"name what to run: gradsafe {options.command} {_USAGE}")
    program = Program(words[0], tuple(words[1:]), options.is_module)
    try:
        program.check()
    except ValueError as error:
        raise UsageError(str(error)) from None
    return program
