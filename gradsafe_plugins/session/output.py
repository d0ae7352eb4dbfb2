"""This module decides where the reporter's messages and files go, alone or among the processes of a job."""

from __future__ import annotations

import itertools
import logging
import os
import weakref
from pathlib import Path
from typing import Any, Callable

import torch.distributed as distributed

from gradsafe_plugins._torch.collectives import add_across_ranks, default_group
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.console import log_clear_of_bars, show_if_possible
from gradsafe_plugins.report.job_files import name_for_process, now, slurm_job, was_restarted
from gradsafe_plugins.report.model import Finding, Report
from gradsafe_plugins.report.storage import ReportFile, check_writable, is_stream
from gradsafe_plugins.report.text import render_finding

_UNCHECKED = "{} of {} ranks ran without gradsafe; start the whole job with `gradsafe exec`"
_runs = itertools.count()


class Output:
    """This class holds the logger and the report files of one run."""

    def __init__(self, ranks: Ranks) -> None:
        self.is_live = False  # there is a report file to keep up to date
        self.show_finding: Callable[[Finding], None] | None = None  # replaces the log, as in a notebook
        self._ranks = ranks
        self._logger: logging.Logger | None = None
        self._paths: list[Path] = []  # the report paths that the program itself asked for
        self._files: dict[Path, ReportFile] = {}  # by the path as it was given, before a rank is added to it
        self._unwritable: set[Path] = set()
        self._process = os.getpid()
        self._run = next(_runs)
        self._began, self._is_restart = now(), was_restarted()
        self._job: Job | None = None
        self._job_paths: list[Path] = []  # the job's report paths, which only a process that trains writes
        self._claimed: dict[tuple[Path, int | None], Path] = {}
        self._for_verdict: Path | None = None  # the private report from which the job's owner makes the last line

    def log_to(self, logger: logging.Logger | None) -> None:
        self._logger = logger

    def add_path(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None:
            check_writable(path)
            self._process, self.is_live = os.getpid(), True
            absolute = Path(os.path.abspath(path))  # the program may change its working folder
            if absolute not in self._paths:
                self._paths.append(absolute)

    def join(self, job: Job) -> None:
        """Also write the report to the job's paths, and to its folder if another process prints the last line."""
        self._job, self._job_paths = job, list(map(Path, job.report_paths))
        self._began, self._is_restart, self._ranks.on_known = job.began, job.is_restart, job.note_rank
        if job.owner != os.getpid():
            self._for_verdict = job.new_path_for_verdict()
            self._job_paths.append(self._for_verdict)
        self.is_live |= bool(self._job_paths)

    def has_last_word(self, report: Report) -> bool:
        """Return whether this process prints the last line. Otherwise the job's owner prints one for all."""
        is_heard = self._job is not None and self._job.awaits_verdict and self._for_verdict not in self._unwritable
        return self._job is None or (report.has_trained and not is_heard)

    def save(self, report: Report) -> None:
        for path in self._paths_for(report):
            self._write(report, path)

    def update(self, report: Report) -> None:
        """Rewrite the files that have fallen behind."""
        if os.getpid() != self._process:  # forked in the middle of a backward or step
            return
        for path in self._paths_for(report):
            file = self._files.get(path)
            if file is None:
                self._write(report, path, to_stream=False)
            elif not file.is_stream and (file.lacks_news(report) or file.lacks_counts(report)):
                self._ranks.note_rank()
                if file.lacks_news(report):
                    self._write(report, path)
                else:
                    self._tell_error(path)
                    file.write_in_background(report)

    def _paths_for(self, report: Report) -> list[Path]:
        return self._paths + self._job_paths if self._job_paths and report.has_trained else self._paths

    def _write(self, report: Report, path: Path, to_stream: bool = True) -> None:
        self._ranks.note_rank()
        report.job = self._job.name if self._job else None
        report.began, report.slurm_job = report.began or self._began, slurm_job()
        own = self._own_name(path, report)
        file = self._files.get(path)
        if file is None or file.name != own:
            if file is not None:
                file.discard()
            file = self._files[path] = ReportFile(own, report, self._is_restart, is_private=path == self._for_verdict)
        if to_stream or not file.is_stream:
            file.write(report)
            self._tell_error(path)

    def _tell_error(self, path: Path) -> None:
        file = self._files[path]
        if file.failure and file.name not in self._unwritable:
            self._unwritable.add(file.name)
            if path != self._for_verdict:
                self._emit(file.failure, logging.WARNING)

    def _own_name(self, path: Path, report: Report) -> Path:
        """Return the file that this process writes for a requested path, since each rank needs its own."""
        job, rank = self._job, report.rank
        if is_stream(path) and (rank is None or path.is_char_device()):
            return path
        if job is None:
            return name_for_process(path, rank)
        if path == self._for_verdict:
            job.show_alive(path.stem)
            return path
        if (path, rank) not in self._claimed:
            is_jobs = path in self._job_paths
            self._claimed[path, rank] = (
                job.claim_name(path, rank, report) if is_jobs else job.take_over_name(path, rank)
            )
        return self._claimed[path, rank]

    def tell(self, finding: Finding, subject: object) -> None:
        """Show a finding, unless another rank or another process of the job has shown it. `subject` identifies it."""
        job = self._job
        is_heard = job is None or job.reaches_console  # a muted rank must not silence one that can print
        # In a child of the job's owner, the job's folder decides, since the group's store dies with rank 0.
        is_below_owner = job is not None and job.owner != os.getpid() and job.awaits_verdict
        is_first_rank = is_below_owner or self._ranks.is_first_to(f"{self._run}/{is_heard}/{subject}")
        if is_first_rank and (job is None or job.note_shown((finding.identity, finding.outcome))):
            if self.show_finding is not None:
                self.show_finding(finding)
            else:
                self._emit(render_finding(finding), logging.WARNING)
        self.note_shown(finding)

    def note_shown(self, finding: Finding) -> None:
        """Keep the job's owner from showing that finding again."""
        if self._job is not None:
            self._job.note_shown(finding.identity)

    def note(self, text: str, subject: object = None) -> None:
        """Log a line from rank 0 alone. If it has a `subject`, only one process of the job logs it."""
        if not self._ranks.rank and (subject is None or self._job is None or self._job.claim(subject)):
            self._emit(text, logging.INFO)

    def _emit(self, text: str, level: int) -> None:
        logger, rank = self._logger or logging.getLogger("gradsafe"), self._ranks.rank
        if rank:
            show_if_possible(f"[rank {rank}] {text}")  # frameworks mute the loggers of other ranks
        elif logger.hasHandlers():
            log_clear_of_bars(logger, level if logger.isEnabledFor(level) else logging.WARNING, text)
        else:
            show_if_possible(text)


class Ranks:
    """This class knows the rank of the process, and tells the report whether the other ranks run gradsafe too.

    Each rank adds itself to a counter in the group's store. Answers are cached, as the group may be destroyed early.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._spot = ""  # the blind spot that the report has for the missing ranks
        self.missing = 0  # how many ranks have not added themselves to the counter
        self.on_known: Callable[[int], None] = lambda rank: None
        self._rank: int | None = None
        self.size: int | None = None
        self._group: Callable[[], Any] = lambda: None  # a weak reference to the group that has counted this rank
        self._is_reachable = True
        self._events = 0

    @property
    def rank(self) -> int | None:
        """Return the rank, or None for a process that trains alone."""
        if self._rank is None:
            rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
            if default_group() is not None:
                rank, size = str(distributed.get_rank()), str(distributed.get_world_size())
            if rank.isdecimal() and size.isdecimal() and int(size) > 1:
                self._rank, self.size = int(rank), int(size)
                self.on_known(self._rank)
        return self._rank

    def update_report(self) -> None:
        """Count the ranks and update the report. This is too slow for each step, as a lone process keeps looking."""
        self.count()
        self.note_rank()
        self.note_missing()

    def note_rank(self) -> None:
        self._report.rank, self._report.world_size = self.rank, self.size

    def note_missing(self) -> None:
        """Keep the first blind spot, and each finding, current with the number of ranks that run without gradsafe."""
        if self.missing or self._spot:
            spots, spot = self._report.blind_spots, _UNCHECKED.format(self.missing, self.size) if self.missing else ""
            if spot != self._spot:
                spots[:] = filter(None, [spot, *(other for other in spots if other != self._spot)])
                self._spot = spot
            for finding in self._report.findings:
                finding.unchecked_ranks = self.missing

    def count(self) -> None:
        """Add this rank to the counter, and read it. Once it holds all ranks, this asks the store nothing."""
        group = default_group()
        is_counted = self._group() is group
        if group is None or self.rank is None or (is_counted and not (self.missing and self._is_reachable)):
            return
        rank, size = distributed.get_rank(), distributed.get_world_size()
        # A store can outlive a rank, as at an elastic restart, and the rank must still count once.
        is_first = not is_counted and add_across_ranks(f"roll/{size}/{rank}", 1) == 1
        counted = add_across_ranks(f"roll/{size}", int(is_first))
        self._group, self._is_reachable = weakref.ref(group), counted is not None
        self.missing = max(0, size - (counted or 1))

    def count_now_and_then(self) -> None:
        """Count the ranks at call 1, 2, 4, 8 and so on, since a missing rank may never appear."""
        self._events += 1
        if not self._events & (self._events - 1):
            self.count()

    def is_first_to(self, subject: str) -> bool:
        """Return whether no other rank has called this method with the same subject."""
        return self.rank is None or default_group() is None or (add_across_ranks(subject, 1) or 1) == 1
