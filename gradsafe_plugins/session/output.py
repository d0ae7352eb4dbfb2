"""Where messages and report files go, in one process or many."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from pathlib import Path
from time import monotonic

import torch.distributed as distributed

from gradsafe_plugins._torch.modules import count_across_ranks
from gradsafe_plugins.report.console import show_if_possible
from gradsafe_plugins.report.live import LiveFile
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import check_writable

_runs = itertools.count()


class Output:
    """The log and the report files of one run."""

    def __init__(self) -> None:
        self._logger: logging.Logger | None = None
        self.paths: list[Path] = []
        self._files: dict[Path, LiveFile] = {}  # by the path that was given, which names no rank
        self._unwritable: set[Path] = set()
        self._process = os.getpid()
        self._rank: int | None = None
        self._run = next(_runs)

    @property
    def rank(self) -> int | None:
        """Remembered, since the process group may be gone by the time of the last report."""
        if self._rank is None:
            if _in_process_group():
                self._rank = distributed.get_rank() if distributed.get_world_size() > 1 else None
            elif os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "").isdecimal():
                self._rank = int(os.environ["RANK"])
        return self._rank

    def log_to(self, logger: logging.Logger | None) -> None:
        self._logger = logger

    def add_path(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None:
            check_writable(path)
            self._process = os.getpid()
            absolute = Path(os.path.abspath(path))  # the program may change its working folder
            if absolute not in self.paths:
                self.paths.append(absolute)

    def save(self, report: Report) -> None:
        for path in self.paths:
            self._write(report, path)

    def update(self, report: Report) -> None:
        """Bring the files up to date, as cheaply as possible."""
        if os.getpid() != self._process:  # forked in the middle of a backward or step
            return
        for path in self.paths:
            file = self._files.get(path)
            if file is None or file.update(report):
                start, is_regular = monotonic(), file is None or file.is_due
                self._write(report, path, to_stream=False)
                if not is_regular:
                    self._files[path].charge(start)

    def _write(self, report: Report, path: Path, to_stream: bool = True) -> None:
        rank = report.rank = self.rank
        own = path if rank is None or path.is_char_device() else path.with_suffix(f".rank{rank}{path.suffix}")
        file = self._files.get(path)
        if file is None or file.path != str(own):
            if file is not None:
                file.discard()
            file = self._files[path] = LiveFile(own)
        try:
            if to_stream or not file.is_stream:
                file.write(report)
        except OSError as error:  # a full disk is no reason to end the training
            if own not in self._unwritable:
                self._unwritable.add(own)
                self._emit(f"gradsafe: could not write the report to {own}: {error}", logging.WARNING)

    def tell(self, text: str, subject: object) -> None:
        """Among several ranks, only the first to get to `subject` tells."""
        if self.rank is not None and _in_process_group():
            with contextlib.suppress(RuntimeError):
                if count_across_ranks(f"gradsafe/{self._run}/{subject}") > 1:
                    return
        self._emit(text, logging.WARNING)

    def note(self, text: str) -> None:
        if not self.rank:
            self._emit(text, logging.INFO)

    def _emit(self, text: str, level: int) -> None:
        logger = self._logger or logging.getLogger("gradsafe")
        if self.rank:
            show_if_possible(f"[rank {self.rank}] {text}")  # frameworks mute the loggers of other ranks
        elif logger.hasHandlers():
            logger.log(level if logger.isEnabledFor(level) else logging.WARNING, "%s", text)
        else:
            show_if_possible(text)


def _in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
