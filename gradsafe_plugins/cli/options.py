"""The options that `run` and `exec` share, and the job that they describe."""

from __future__ import annotations

import argparse
import os
from typing import Iterable

from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.follow import process
from gradsafe_plugins.job import Job
from gradsafe_plugins.report.storage import check_writable
from gradsafe_plugins.settings import POLICIES, Settings


def add_settings(parser: argparse.ArgumentParser) -> None:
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


def settings_from(options: argparse.Namespace, programs: Iterable[str]) -> Settings:
    """`programs` are files that the report must not replace."""
    values = {name: getattr(options, name) for name in Settings.names()}
    try:
        if options.report_path:
            check_writable(options.report_path)
            # The program may change directory.
            path = values["report_path"] = os.path.join(os.getcwd(), options.report_path)
            if path.endswith(".py") or os.path.realpath(path) in map(os.path.realpath, programs):
                raise ValueError(f"--report {options.report_path} would overwrite a program; name a .json file")
        return Settings(**values)
    except ValueError as error:
        raise UsageError(str(error)) from None


def job_for(settings: Settings) -> Job:
    """A new job, unless this command is itself part of one."""
    follower = process.current()
    if follower is not None and follower.job.awaits_verdict:
        return follower.job.narrowed(settings)
    try:
        return Job.open(settings)
    except OSError as error:
        raise UsageError(f"cannot make a temporary folder for the job: {error}") from None


def _count_or_word(text: str) -> int | str:
    """Settings rejects any word but "all", and names the choices."""
    return int(text) if text.isdecimal() else text
