"""Find a source edit for each finding, prove it by running it, and print it as a diff.

The program is run several times, a few iterations each, with all its side effects: point it
at a scratch output folder. An edit is offered only if losses and gradients match those of the
repaired run and no finding remains. The diff goes to standard output, the rest to standard error.

  gradsafe fix train.py --batch-size 2 > fix.diff
  gradsafe fix --write -m package.train

Exit status: 0 if an edit was proven or nothing was found, 1 if not, or if --write could not write.
"""

from __future__ import annotations

import argparse
import math
import signal

from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.cli.fix_result import present, say
from gradsafe_plugins.cli.program import add_program_arguments, program_from
from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.search import Limits, Search
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.phrases import printable
from gradsafe_plugins.settings import Settings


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
        help="leave a finding as it is; can be repeated",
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
    add_program_arguments(parser)


def main(options: argparse.Namespace) -> int:
    program = program_from(options)
    try:
        ignore = Settings(ignore=options.ignore).ignore
    except ValueError as error:
        raise UsageError(str(error)) from None
    limits = Limits(options.check_iters, options.max_runs, options.timeout)
    say(
        f"{program.target} will be run several times (at most {limits.runs}), a few iterations each. "
        "Whatever it writes or uploads, it will do each time."
    )
    # Trials have sessions of their own, so they outlive us unless we get to end them.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Runner() as runner:
            result = Search(runner, program, limits, ignore, lambda line: show(printable(f"  {line}"))).run()
    except KeyboardInterrupt:
        say("interrupted; no source file was changed")
        return 130
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return present(result, options.write)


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
