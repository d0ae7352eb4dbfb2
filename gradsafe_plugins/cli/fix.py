"""Find a source edit for each finding, prove it by running it, and print it as a diff.

The program is run several times, a few iterations each. An edit is offered only if losses and
gradients match those of the repaired run, no finding remains, and nothing else can see memory
that the edit stops writing to. The diff goes to standard output, the rest to standard error.

What the program writes, renames or deletes goes to a scratch layer that is thrown away, and known
experiment trackers are switched off. Other programs except rm, cp and their kin, native code that
opens files itself, the network and database servers are not contained. Files that changed anyway
are listed.

  gradsafe fix train.py --batch-size 2 > fix.diff
  gradsafe fix --write -m package.train

Exit status: 0 if an edit was proven or nothing was found, 1 if not, or if --write could not write.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import signal
from contextlib import contextmanager
from importlib.machinery import PathFinder
from typing import Iterator

from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.cli.fix_result import present, say
from gradsafe_plugins.cli.options import add_no_config, chosen_values
from gradsafe_plugins.cli.program import add_program_arguments, program_from
from gradsafe_plugins.fix import scratch
from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.scratch.watch import MAX_FILES, MAX_FILES_IN_FOLDER, MAX_SECONDS, Watch
from gradsafe_plugins.fix.search import Limits, Search
from gradsafe_plugins.launch import Program
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.phrases import counted, printable
from gradsafe_plugins.settings import Settings

_CONTAINED = (
    "Its files go to a scratch layer that is thrown away, and known trackers are off. "
    "Not contained: other programs except rm, cp and their kin, native code that opens files itself, "
    "the network and database servers."
)
_CHANGES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Limits()
    parser.add_argument("--write", action="store_true", help="also apply the edit to the files")
    parser.add_argument(
        "--check-iters",
        type=_count,
        metavar="N",
        help=f"iterations in each run (default: {Settings().check_iters}, or more until a first finding)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[:PATH[:LINE]]",
        help="leave a finding as it is; can be repeated, and adds to `ignore` in pyproject.toml",
    )
    parser.add_argument(
        "--max-runs", type=_count, default=default.runs, metavar="N", help="give up after N runs (default: %(default)s)"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=default.seconds,
        metavar="SECONDS",
        help="the longest that one run may take (default: %(default)s)",
    )
    add_no_config(parser)
    add_program_arguments(parser)


def main(options: argparse.Namespace) -> int:
    program = program_from(options)
    try:
        ignore = Settings(ignore=chosen_values(options)["ignore"]).ignore
    except ValueError as error:
        raise UsageError(str(error)) from None
    limits = Limits(options.check_iters, options.max_runs, options.timeout)
    effects = _CONTAINED if scratch.IS_AVAILABLE else "Whatever it writes or uploads, it will do each time."
    watch = result = runner = changes = None
    status = 130
    with _interrupted_once():
        try:
            say(f"{program.target} will be run several times (at most {limits.runs}), a few iterations each. {effects}")
            watch = Watch([os.getcwd(), *_folders_of(program)])
            with Runner() as runner:
                result = Search(runner, program, limits, ignore, lambda line: show(printable(f"  {line}"))).run()
            changes = watch.changes(runner.scratch.touched)  # before --write adds its own
            status = present(result, options.write)
        except KeyboardInterrupt:
            say("interrupted; no edit was written" if changes is None else "interrupted")
        finally:  # also if the reader of the diff has gone
            if changes is None and watch and runner:
                changes = watch.changes(runner.scratch.touched)
            _tell_changes(changes or {}, runs_differ=result is not None and "already differ" in result.refusal)
    if watch and not watch.is_complete:
        say(
            f"not every file was checked for changes: the limits are {MAX_FILES:,} files, "
            f"{MAX_FILES_IN_FOLDER:,} in one folder, and {MAX_SECONDS} s"
        )
    return status


@contextmanager
def _interrupted_once() -> Iterator[None]:
    """Trials outlive us unless we get to end them, and a second signal must not cut that or the tidying short."""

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
    if not program.is_module:
        path = os.path.realpath(program.target)
        return [path if os.path.isdir(path) else os.path.dirname(path)]
    package = program.target.partition(".")[0]
    spec = PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)
    return list((spec and spec.submodule_search_locations) or ())


def _tell_changes(changes: dict[str, str], runs_differ: bool) -> None:
    if not changes:
        return
    say(
        f"warning: {counted(len(changes), 'file')} changed on the disk during the runs, "
        "through another program or native code:"
    )
    here = os.path.join(os.path.realpath(os.getcwd()), "")
    for path, change in list(changes.items())[:_CHANGES_SHOWN]:
        show(printable(f"  {change}: {path[len(here) :] if path.startswith(here) else path}"))
    if len(changes) > _CHANGES_SHOWN:
        show(f"  and {len(changes) - _CHANGES_SHOWN} more")
    if runs_differ:
        say("if the program reads one of these, that is the likely reason why its runs differ")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0 and up to a million, not {text!r}")
    return seconds
