"""The owner's last word on its job, made from the reports of all the processes."""

from __future__ import annotations

import functools
import gc
import io
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.job.command import exit_as
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.console import show_if_possible
from gradsafe_plugins.report.gate import NEVER, failure_of
from gradsafe_plugins.report.job_files import slurm_job
from gradsafe_plugins.report.merge import merge, missing_ranks, ranks_among
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import ReportFile, is_stream, write_report
from gradsafe_plugins.report.text import render_finding, summary_line

if TYPE_CHECKING:
    from gradsafe_plugins.job.process import Follower
    from gradsafe_plugins.session.reporter import Reporter

GRACE_SECONDS = 10.0  # for the other ranks, when the command itself has ended well

_KILLED = "a process was killed, so the checks at its exit were not made"
_LOST = "the job's temporary folder was removed, and with it the reports of any other processes"
_RUNNING = "a process was still training when the command ended"


class Verdict:
    """Given once, by the process that owns the job."""

    def __init__(self, job: Job, follower: Follower) -> None:
        self.status = 0
        self._job = job
        self._follower = follower
        self.is_given = False
        wrap_sudden_ends(job, follower, self)

    def give(self) -> None:
        if self.is_given or self._job.owner != os.getpid():
            return
        self.is_given = True
        self._follower.leave()
        has_failed = give_verdict(self._job, self._follower.reporter, self.status)
        self.status = self.status or int(has_failed)

    def give_at_exit(self) -> None:
        chosen, was_given = self.status, self.is_given
        self.give()
        # Python has taken the exit status already, and forgets a Ctrl-C once it has run more code.
        if self.is_given and not was_given and (self.status != chosen or self.status < 0):
            _flush_files()
            os._exit(exit_as(self.status))


def _flush_files() -> None:
    """As Python would, if it were left to finish."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                file.flush()


def others_are_training(job: Job) -> bool:
    return any(report.ended is False and job.is_alive(name) for name, report in job.reports().items())


def give_verdict(job: Job, own: Reporter | None, status: int) -> bool:
    """End the job, whose command ended with `status`. Returns whether it fails the gate, or a process was stopped."""
    deadline = time.monotonic() + (0 if status else GRACE_SECONDS)
    while others_are_training(job) and time.monotonic() < deadline:
        time.sleep(0.05)
    others = {f"process {name.partition('-')[0]}": _ended(job, name, it) for name, it in job.reports().items()}
    say = own.output.note if own and not own.ranks.rank else show_if_possible

    notes, reports = job.blind_spots() if job.is_intact else [_LOST], dict(others)
    everyone = [*others.values(), *([own.report] if own and own.report.has_trained else [])]
    ranks, size = ranks_among(everyone)
    cut_short = None
    if status and others and not any(report.findings or report.blind_spots for report in everyone):
        cut_short = f"the command ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
        notes.append(cut_short)
    if own is not None and own.report.has_trained:
        own.report.blind_spots += notes
        own.output.save(own.report)
        reports["the main process"] = own.report
    elif not others:
        reports["the main process"] = own.report if own else Report(ended=True)
        reports["the main process"].blind_spots += notes
        _store(job, reports["the main process"], say)
    elif notes:
        # Every machine may have notes, so each stores them beside its first rank's report.
        rank = min(ranks) if 0 < len(ranks) < size else None
        _store(job, Report(blind_spots=notes, ended=True, cut_short=cut_short), say, rank)

    merged = merge(reports)
    verdict = merged.report
    verdict.blind_spots += [note for note in notes if not any(note in spot for spot in verdict.blind_spots)]
    if others and (missing := job.ranks() - ranks):
        verdict.blind_spots.append(missing_ranks(len(missing), max(size, len(missing | ranks))))
    _recount(job, verdict)
    for finding in verdict.findings:
        if not job.was_shown(finding.identity):
            say(render_finding(finding))
    if others or not (own and own.ranks.rank):  # of ranks that are each a job of their own, the first speaks
        is_part = others and 0 < len(ranks) < size
        say(summary_line(verdict, f"{len(ranks):,} of {size:,} ranks" if is_part else _processes(len(reports))))
    job.close()
    return _fails_gate(job, verdict) or any(finding.outcome == "stopped" for finding in verdict.findings)


def _processes(count: int) -> str:
    return f"{count:,} processes" if count > 1 else ""


def hand_in(job: Job, report: Report) -> None:
    """The report of checkers that stood in for the job's own, and whose findings have been shown."""
    if report.has_trained:
        write_report(replace(report, job=job.name), job.new_path_for_verdict(), is_private=True)
        for finding in report.findings:
            job.note_shown(finding.identity)
        _store(job, report, show_if_possible)


def judge_branch(job: Job) -> bool:
    """For a command inside another's job: whether its own processes fail its own gate."""
    if job.fail_on == NEVER:
        return False
    # One that is still running may be waiting for this process's atexit handlers.
    reports = {name: replace(it, ended=it.ended or job.is_alive(name)) for name, it in job.reports().items()}
    verdict = merge(reports or {"": Report()}).report
    _recount(job, verdict)
    return _fails_gate(job, verdict)


def _recount(job: Job, verdict: Report) -> None:
    if job.settings.baseline is not None:
        with suppress(ValueError):  # it was removed meanwhile, so each process's word stands
            Baseline.read(job.settings.baseline).recount(verdict)


def _fails_gate(job: Job, verdict: Report) -> bool:
    failure = failure_of(verdict, job.fail_on)
    if failure:
        show_if_possible(failure)  # not through the program's logging, which may go to a file
    return bool(failure)


def _ended(job: Job, name: str, report: Report) -> Report:
    if report.ended is False:
        report.cut_short = _RUNNING if job.is_alive(name) else _KILLED
        report.blind_spots.insert(0, report.cut_short)
    return replace(report, ended=True)


def _store(job: Job, report: Report, say: Callable[[str], None], rank: int | None = None) -> None:
    """For what no process's own report holds."""
    report = replace(report, job=job.name, began=job.began, slurm_job=slurm_job())
    for path in map(Path, job.report_paths):
        file = ReportFile(path if is_stream(path) else job.claim_name(path, rank, report), report, job.is_restart)
        file.write(report)
        if file.failure:
            say(file.failure)


def wrap_sudden_ends(job: Job, follower: Follower, verdict: Verdict) -> None:
    """Keep a gate shut if the program leaves by `os._exit` or `os.exec*`, which run no `atexit` handler."""
    if job.fail_on == NEVER or job.owner != os.getpid():
        return
    leave = os._exit

    @functools.wraps(leave)
    def judge_and_leave(status: int) -> None:
        # A failure needs no verdict, and a watchdog's must not wait for one.
        if not status % 256 and job.owner == os.getpid() and not verdict.is_given:
            try:
                follower.stop_checking(None)
                verdict.give()
            except BaseException:
                leave(1)  # no verdict is no pass
            status = verdict.status
        leave(status)

    def handing_over(execute: Callable[..., Any]) -> Callable[..., Any]:
        """The Python that takes this one's place gives the verdict."""

        @functools.wraps(execute)
        def hand_over(*args: Any, **kwargs: Any) -> Any:
            report = follower.reporter.report if follower.reporter else None
            if job.owner != os.getpid() or report is None or not report.has_trained:
                return execute(*args, **kwargs)
            path = job.new_path_for_verdict()
            with suppress(OSError):
                write_report(replace(report, ended=True), path, is_private=True)
            try:
                return execute(*args, **kwargs)
            finally:  # it has failed, so this process goes on
                with suppress(OSError):
                    path.unlink()

        return hand_over

    for wrapper in (judge_and_leave, handing_over(os.execv), handing_over(os.execve)):  # all `exec*` call these
        wrapper.__module__ = "os"  # where pickle will find it
        Replacements().replace(os, wrapper.__name__, wrapper)
