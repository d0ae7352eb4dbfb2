"""Find a source edit for each finding, check it by running it, and print it as a diff.

The diff on standard output is a safe edit: it changes only which memory backward reads. Shorter
edits are listed on standard error as alternatives, each with what it assumes about your program.

The program is run several times, for a few iterations each. On Linux, what these runs write is
thrown away or refused, and they have no network. Elsewhere fix asks first.

  gradsafe fix train.py --batch-size 2 > fix.diff
  gradsafe fix --pick 1 --write -m package.train
  gradsafe fix --check mine.diff train.py

The exit status is 0 if the diff fixes every finding, or if your own edit gives the right gradients.
It is 1 otherwise, and if --write could not write.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Iterator

from gradsafe_plugins.cli.fix_result import present, present_check, say
from gradsafe_plugins.cli.options import UsageError, add_program_arguments, chosen_values, program_from
from gradsafe_plugins.explanations import SEVERITIES
from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, NOTHING, Containment
from gradsafe_plugins.fix.files import Files, files_changed_by
from gradsafe_plugins.fix.runner import Runner, Runs
from gradsafe_plugins.fix.search import check, search
from gradsafe_plugins.fix.trial import Trial
from gradsafe_plugins.job.config import add_no_config
from gradsafe_plugins.job.launch import Program
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.phrases import printable
from gradsafe_plugins.settings import Settings

_WAYS = {
    NAMESPACES: "contained by Linux namespaces: what it writes is thrown away",
    LANDLOCK: "contained by Landlock in a throwaway copy of the project: other folders are read-only",
    NOTHING: "uncontained in a throwaway copy of the project: every run can change other folders and use the network",
}
_NOTES = [rule for rule, severity in SEVERITIES.items() if severity == "note"]  # the trials ignore these rules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--write", action="store_true", help="also apply the edit to the files")
    add("--pick", type=_count, metavar="N", help="use alternative N in place of the default diff")
    add("--check", type=Path, metavar="FILE.diff", help="test whether your own edit fixes the gradients")
    add(
        "--scratch",
        action="append",
        default=[],
        metavar="DIR",
        help="let the runs write to this folder, and throw their changes away; can be repeated",
    )
    add("--allow-network", action="store_true", help="let every run download and upload")
    add("--uncontained", action="store_true", help="run in a copy of the project, and protect nothing outside it")
    iterations = f"default: {Settings().check_iters}, or more until a fault shows"
    add("--check-iters", type=_count, metavar="N", help=f"iterations in each run ({iterations})")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[:PATH[:LINE]]",
        help="leave a finding as it is; can be repeated, and adds to `ignore` in pyproject.toml",
    )
    add("--max-runs", type=_count, default=60, metavar="N", help="give up after N runs (default: %(default)s)")
    add("--timeout", type=_seconds, default=300, metavar="SECONDS", help="time limit for a run (default: %(default)s)")
    add_no_config(parser)
    add_program_arguments(parser)


def main(options: argparse.Namespace) -> int:
    program = program_from(options)
    try:
        ignore = Settings(ignore=chosen_values(options)["ignore"]).ignore
    except ValueError as error:
        raise UsageError(str(error)) from None
    if options.check and (options.write or options.pick):
        raise UsageError("--check tests your own edit, so it takes neither --write nor --pick")
    own_edit = _read_diff(options.check) if options.check else None
    with _interrupted_once():
        ending = "interrupted; no edit was written"
        try:
            containment = _containment(options, program)
            say(_announcement(program, containment, options.max_runs))
            iterations = options.check_iters or int(Settings().check_iters)
            trial = Trial(program, os.getcwd(), options.timeout, containment, (*ignore, *_NOTES))
            trial = replace(trial, iterations=iterations, waits_for_finding=options.check_iters is None)
            with Runner() as runner:
                runs = Runs(runner, options.max_runs, lambda line: show(printable(f"  {line}")))
                result = check(runs, trial, own_edit) if own_edit else search(runs, trial)
            ending = "interrupted"
            return present_check(result) if own_edit else present(result, options.write, options.pick)
        except KeyboardInterrupt:
            say(ending)
            return 130


def _announcement(program: Program, containment: Containment, runs: int) -> str:
    network = ", and it has no network" if containment.is_offline else ", but it may use the network"
    way = _WAYS[containment.way] + ("" if containment.way == NOTHING else network)
    return f"{program.target} will be run several times (at most {runs}), {way}"


def _read_diff(path: Path) -> Files:
    try:
        return files_changed_by(path.read_bytes())
    except OSError as error:  # git may be missing, too
        raise UsageError(f"--check needs {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(printable(f"cannot check {path}: {error}")) from None


def _containment(options: argparse.Namespace, program: Program) -> Containment:
    """Choose the strongest containment that this system allows, and ask the user before running with none."""
    scratch = tuple(map(os.path.realpath, options.scratch))
    folders = (*map(os.path.realpath, [os.getcwd(), *_folders_of(program)]), *scratch)
    containment = Containment(NOTHING, folders, scratch, options.allow_network)
    if options.uncontained:
        return containment
    containment = containment.strongest()
    if containment.way == NOTHING:
        announcement = _announcement(program, containment, options.max_runs)
        problem = f"this system allows neither namespaces nor Landlock, so {announcement}"
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            raise UsageError(printable(f"{problem}. Pass --uncontained to accept that"))
        print(f"gradsafe: {printable(problem)}. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UsageError("nothing was run")
    return containment


@contextmanager
def _interrupted_once() -> Iterator[None]:
    """Turn the first signal into KeyboardInterrupt and ignore the rest, so that trials are ended and files removed."""

    def interrupt(*_: object) -> None:
        for number in earlier:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
    earlier = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        for number in earlier:
            signal.signal(number, interrupt)
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _folders_of(program: Program) -> list[str]:
    """Return the folder of the script, or the folders of the module's top-level package."""
    if not program.is_module:
        path = os.path.realpath(program.target)
        return [path if os.path.isdir(path) else os.path.dirname(path)]
    package = program.target.partition(".")[0]
    spec = PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)
    return list((spec and spec.submodule_search_locations) or ())


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0 and up to a million, not {text!r}")
