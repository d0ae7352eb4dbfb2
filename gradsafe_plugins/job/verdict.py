"""The verdict ends a job: it merges the reports of all processes, prints the last line and decides the exit status.

Only the job's owner, the process of the command, does this. `gradsafe exec` calls `give_verdict` once its command ends.
`gradsafe run` shares its process with the program, which may exit in many ways, so there a `Verdict` makes that call.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.job.command import exit_as
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.job.process import JobProcess, OwnRun
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.console import show_if_possible
from gradsafe_plugins.report.gate import NEVER, failure_of
from gradsafe_plugins.report.job_files import slurm_job
from gradsafe_plugins.report.merge import merge, missing_ranks, ranks_among
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import ReportFile, is_stream, write_report
from gradsafe_plugins.report.text import render_finding, summary_line

_GRACE_SECONDS = 10.0  # how long to wait for processes that are still training after the command has succeeded

_KILLED = "a process was killed, so the checks at its exit were not made"
_LOST = "the job's temporary folder was removed, and with it the reports of any other processes"
_RUNNING = "a process was still training when the command ended"


class Verdict:
    """A Verdict calls `give_verdict` once, and only if this process owns the job. `status` is the exit status."""

    def __init__(self, process: JobProcess) -> None:
        self.status = 0
        self._process = process
        self._job = process.job
        self._is_given = False

    @property
    def _is_due(self) -> bool:
        return not self._is_given and self._job.owner == os.getpid()

    def give(self) -> None:
        if self._is_due:
            self._is_given = True
            self._process.leave()
            has_failed = give_verdict(self._job, self._process.own_run(), self.status)
            self.status = self.status or int(has_failed)

    def give_at_exit(self) -> None:
        """Give the verdict after the program's own atexit handlers have run, unless it has been given by then."""
        atexit.register(self._at_exit)
        if self._job.fail_on != NEVER and self._is_due:
            # `os._exit` and `os.exec*` skip atexit, and so `--fail-on`. Every `os.exec*` calls execv or execve.
            for name, handler in (("_exit", self._exit), ("execv", self._exec), ("execve", self._exec)):
                Replacements().wrap(os, name, handler)
                getattr(os, name).__module__ = "os"  # where pickle will find it

    def _at_exit(self) -> None:
        chosen, was_due = self.status, self._is_due
        self.give()
        # By now only `os._exit` can change the exit status. Python also forgets a Ctrl-C once it has run more code.
        if was_due and (self.status != chosen or self.status < 0):
            for file in gc.get_objects():  # `os._exit` flushes no files
                if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                    with suppress(OSError, ValueError):
                        file.flush()
            os._exit(exit_as(self.status))

    def _exit(self, leave: Callable[[int], None], status: int) -> None:
        # A nonzero status fails anyway, and a watchdog that calls `os._exit` must not be kept waiting.
        if not status % 256 and self._is_due:
            try:
                self._process.stop_checking(None)
                self.give()
            except BaseException:
                leave(1)  # a run that could not be judged must not pass
            status = self.status
        leave(status)

    def _exec(self, execute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Before `os.exec*`, store this process's report for the new program, which will give the verdict."""
        own = self._process.own_run() if self._job.owner == os.getpid() else None
        if own is None or not own.report.has_trained:
            return execute(*args, **kwargs)
        path = self._job.new_path_for_verdict()
        with suppress(OSError):
            write_report(replace(own.report, ended=True), path, is_private=True)
        try:
            return execute(*args, **kwargs)
        finally:  # `exec` returns only if it fails, and then this process goes on with its report
            with suppress(OSError):
                path.unlink()


def give_verdict(job: Job, own: OwnRun | None, status: int) -> bool:
    """End the job, whose command ended with `status`. Return whether it fails `fail_on`, or a process was stopped."""
    deadline = time.monotonic() + (0 if status else _GRACE_SECONDS)
    while job.others_are_training() and time.monotonic() < deadline:
        time.sleep(0.05)
    others = {f"process {name.partition('-')[0]}": _ended(job, name, it) for name, it in job.reports().items()}
    say = own.log if own and not own.rank else show_if_possible

    # The job's own blind spots belong to no process, and must get into some stored report.
    spots, reports = job.blind_spots() if job.is_intact else [_LOST], dict(others)
    everyone = [*others.values(), *([own.report] if own and own.report.has_trained else [])]
    ranks, size = ranks_among(everyone)
    has_other_machines = 0 < len(ranks) < size
    cut_short = None
    if status and others and not any(report.findings or report.blind_spots for report in everyone):
        cut_short = f"the command ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
        spots.append(cut_short)
    if own and own.report.has_trained:
        own.report.blind_spots += spots
        own.save(own.report)
        reports["the main process"] = own.report
    elif not others:
        main = reports["the main process"] = own.report if own else Report(ended=True)
        main.blind_spots += spots
        _store(job, main, say)
    elif spots:
        rank = min(ranks) if has_other_machines else None  # each machine stores them beside its first rank's report
        _store(job, Report(blind_spots=spots, ended=True, cut_short=cut_short), say, rank)

    verdict = _merged(job, reports)
    verdict.blind_spots += [spot for spot in spots if not any(spot in known for known in verdict.blind_spots)]
    if others and (missing := job.ranks() - ranks):
        verdict.blind_spots.append(missing_ranks(len(missing), max(size, len(missing | ranks))))
    for finding in verdict.findings:
        if not job.was_shown(finding.identity):
            say(render_finding(finding))
    if others and has_other_machines:
        say(summary_line(verdict, f"{len(ranks):,} of {size:,} ranks"))
    elif others or not (own and own.rank):  # where each rank is a job of its own, only the first one prints
        say(summary_line(verdict, f"{len(reports):,} processes" if len(reports) > 1 else ""))
    job.close()
    return _fails(job, verdict) or any(finding.outcome == "stopped" for finding in verdict.findings)


def nested_command_fails(job: Job) -> bool:
    """Return whether the processes of a command that runs inside another's job fail that command's own `fail_on`."""
    if job.fail_on == NEVER:
        return False
    # Count a live process as ended, since it may only be waiting for this process's atexit handlers.
    reports = {name: replace(it, ended=it.ended or job.is_alive(name)) for name, it in job.reports().items()}
    return _fails(job, _merged(job, reports or {"": Report()}))


def add_report(job: Job, report: Report) -> None:
    """Add pytest's report to the job. Its checkers replaced the job's checker, and have shown their findings."""
    if report.has_trained:
        write_report(replace(report, job=job.name), job.new_path_for_verdict(), is_private=True)
        for finding in report.findings:
            job.note_shown(finding.identity)
        _store(job, report, show_if_possible)


def _merged(job: Job, reports: dict[str, Report]) -> Report:
    merged = merge(reports).report
    if job.settings.baseline is not None:
        with suppress(ValueError):  # the baseline is gone, so keep what each process marked as known
            Baseline.read(job.settings.baseline).recount(merged)
    return merged


def _fails(job: Job, verdict: Report) -> bool:
    if failure := failure_of(verdict, job.fail_on):
        show_if_possible(failure)  # not through the program's logging, which may go to a file
    return bool(failure)


def _ended(job: Job, name: str, report: Report) -> Report:
    """Return the report as ended. If its process never finished it, add a blind spot that says why."""
    if report.ended is False:
        report.cut_short = _RUNNING if job.is_alive(name) else _KILLED
        report.blind_spots.insert(0, report.cut_short)
    return replace(report, ended=True)


def _store(job: Job, report: Report, say: Callable[[str], None], rank: int | None = None) -> None:
    """Write a report that no process has written itself to the paths that the user gave."""
    report = replace(report, job=job.name, began=job.began, slurm_job=slurm_job())
    for path in map(Path, job.report_paths):
        file = ReportFile(path if is_stream(path) else job.claim_name(path, rank, report), report, job.is_restart)
        file.write(report)
        if file.failure:
            say(file.failure)
