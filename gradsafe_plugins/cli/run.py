"""Run a training program under the checker, without an edit to it.

The program starts as it would under `python`, and its exit status is passed on;
if gradsafe stopped it, the status is 1 even where the program caught the error.
gradsafe's options go before the script; everything after it belongs to the script.

  gradsafe run train.py --epochs 3
  gradsafe run --on-violation raise --report report.json -m package.train
"""

from __future__ import annotations

import argparse
import os
import sys
import threading
from typing import TYPE_CHECKING

from gradsafe_plugins import launch
from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.cli.import_watch import after_import
from gradsafe_plugins.cli.old_mmcv import install_when_imported
from gradsafe_plugins.cli.program import add_program_arguments, program_from
from gradsafe_plugins.errors import GradSafeError, bug_count
from gradsafe_plugins.report.console import show_if_possible
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import check_writable, write_report
from gradsafe_plugins.report.text import summary_line
from gradsafe_plugins.settings import POLICIES, Settings

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Settings()
    parser.add_argument(
        "--check-iters",
        type=_count_or_word,
        default=default.check_iters,
        metavar="N|all",
        help="how many iterations to watch (default: %(default)s)",
    )
    parser.add_argument(
        "--on-violation",
        choices=POLICIES,
        default=default.on_violation,
        help="on an error: repair it and keep training, hand over to anomaly mode, or stop (default: %(default)s)",
    )
    parser.add_argument("--strict", action="store_true", help="warnings count as errors and stop the run")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[:PATH[:LINE]]",
        help="silence a rule, everywhere or in one place; can be repeated",
    )
    parser.add_argument("--report", dest="report_path", metavar="FILE", help="write the report to this JSON file")
    parser.add_argument(
        "--max-copy-mb",
        type=float,
        default=default.max_copy_mb,
        metavar="MB",
        help="the most memory that copies of saved tensors may hold at once (default: %(default)s)",
    )
    parser.add_argument(
        "--no-always-on",
        dest="always_on",
        action="store_false",
        help="after the watched iterations, only keep repairing the faults that they showed",
    )
    add_program_arguments(parser)


def main(options: argparse.Namespace) -> int:
    program = program_from(options)
    watch = _Watch(_settings_from(options, program))
    with after_import("torch", watch.start), install_when_imported():
        ending = program.run()
    try:
        watch.stop(ending.error)
    except GradSafeError as error:
        show_if_possible(f"gradsafe: {error}")
        return ending.exit_status() or 1
    return ending.exit_status() or int(watch.has_stopped)  # the program may have caught the stop


def _count_or_word(text: str) -> int | str:
    """Settings rejects any word but "all", and names the choices."""
    return int(text) if text.isdecimal() else text


def _settings_from(options: argparse.Namespace, program: launch.Program) -> Settings:
    values = {name: getattr(options, name) for name in Settings.names()}
    try:
        if options.report_path:
            check_writable(options.report_path)
            # The program may change directory.
            path = values["report_path"] = os.path.join(os.getcwd(), options.report_path)
            if path.endswith(".py") or os.path.realpath(path) == os.path.realpath(program.target):
                raise ValueError(f"--report {options.report_path} would overwrite a program; name a .json file")
        return Settings(**values)
    except ValueError as error:
        raise UsageError(str(error)) from None


class _Watch:
    """A Checker that starts once the program has imported torch, if it ever does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process = os.getpid()
        self._thread = threading.current_thread()
        self._checker: Checker | None = None

    @property
    def has_stopped(self) -> bool:
        findings = self._checker.report.findings if self._checker and os.getpid() == self._process else []
        return bug_count() > 0 or any(finding.outcome == "stopped" for finding in findings)

    def start(self) -> None:
        if os.getpid() != self._process or threading.current_thread() is not self._thread:
            return
        from gradsafe_plugins.checker import Checker

        checker = Checker(**{name: getattr(self._settings, name) for name in Settings.names()})
        checker.start()
        self._checker = checker

    def stop(self, error: BaseException | None) -> None:
        if os.getpid() != self._process:
            return  # a forked child that ran to the end of the script
        if self._checker is not None:
            self._checker.stop(error)
            return
        report = Report()
        if "torch" in sys.modules:
            report.blind_spots.append("torch was not first imported by the main thread; import it there to be checked")
        show_if_possible(summary_line(report))
        if self._settings.report_path is not None:
            write_report(report, self._settings.report_path)
