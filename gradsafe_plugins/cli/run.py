"""Run a training program under gradsafe, without editing it.

The program starts as it would under `python`, and the Python processes that it starts are checked too.
Its exit status is passed on; if gradsafe stopped a process, the status is 1 even where the error was caught.
gradsafe's options go before the script; everything after it belongs to the script.
Options that are not given are taken from [tool.gradsafe] in pyproject.toml.

  gradsafe run train.py --epochs 3
  gradsafe run --on-violation raise --report report.json -m package.train
  gradsafe run --fail-on error --baseline baseline.json train.py
"""

from __future__ import annotations

import argparse
import os
import signal
import sys

from gradsafe_plugins.cli.options import add_program_arguments, hint_at_late_options, job_for, program_from
from gradsafe_plugins.errors import bug_count
from gradsafe_plugins.integrations.unedited.process import join_job
from gradsafe_plugins.job.config import add_settings
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.job.verdict import Verdict, nested_command_fails


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_program_arguments(parser)


def main(options: argparse.Namespace) -> int:
    program = program_from(options)
    job = job_for(options, [program.target])
    hint_at_late_options(options, program.words)
    process_id = os.getpid()  # a forked child returns here too
    process = join_job(job.to_json())
    verdict = Verdict(process)
    verdict.give_at_exit()
    ending = program.run()
    process.stop_checking(ending.error)
    findings = process.reporter.report.findings if process.reporter else []
    has_stopped = bug_count() > 0 or any(finding.outcome == "stopped" for finding in findings)
    status = -signal.SIGINT if isinstance(ending.error, KeyboardInterrupt) else ending.status % 256
    verdict.status = status or int(has_stopped)  # the program may have caught the stop
    if job.owner == os.getpid() and not _has_children_at_work(job):
        verdict.give()
    elif job.nesting and os.getpid() == process_id and nested_command_fails(job):
        verdict.status = verdict.status or 1
    return ending.exit_status() % 256 or verdict.status


def _has_children_at_work(job: Job) -> bool:
    """Return whether children are still running, so that the job's last line must wait until atexit has ended them."""
    processes = sys.modules.get("multiprocessing.process")
    joined = processes is not None and any(not child.daemon for child in processes.active_children())
    return joined or job.others_are_training()
