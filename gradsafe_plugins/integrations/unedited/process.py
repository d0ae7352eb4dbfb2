"""Each process of a job starts a checker here, once it has imported torch, if it ever does.

`gradsafe run` calls `join_job`, and the job's sitecustomize calls `join_inherited_job` in every other process.
Most processes never train, so whatever is slow to load is imported late.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, Iterator

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.integrations.unedited.frameworks import attach_when_imported
from gradsafe_plugins.job.process import JobProcess, OwnRun, add_job_to

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker
    from gradsafe_plugins.session.reporter import Reporter

_OTHER_THREAD = "torch was not first imported by the main thread; import it there to be checked"
_HELPER_TRAINED = "a backward ran unchecked, in a launcher, a DataLoader's worker or a worker that was still starting"

# These processes import torch, but are not there to train. To start a checker would take them seconds.
_LAUNCHER_COMMANDS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds")
_LAUNCHERS = ("torch.distributed.run.", "torch.distributed.launch.", "accelerate.commands.", "deepspeed.launcher.")
_STARTS_WORKERS = ("multiprocessing.spawn", "multiprocessing.forkserver")


class CheckedProcess(JobProcess):
    """A CheckedProcess starts a checker if this process trains. A forked child inherits it, and starts its own."""

    current: CheckedProcess | None = None  # None outside a job

    def __init__(self, job_json: str) -> None:
        super().__init__(job_json)
        self._checker: Checker | None = None
        self.reporter: Reporter | None = None
        self._trains: bool | None = None  # None until the process's role is known
        self._is_paused = False
        self._thread = threading.get_ident()
        self._engine_wrapper = Replacements()  # notices a backward in a process that was taken not to train

    def begin(self) -> None:
        self._undo.enter_context(attach_when_imported(self._is_checking))
        self.wait_for_imports(("torch", self._on_torch))

    def leave(self) -> None:
        super().leave()
        self._engine_wrapper.restore()
        CheckedProcess.current = None

    def own_run(self) -> OwnRun | None:
        if (reporter := self.reporter) is None:
            return None
        return OwnRun(reporter.report, reporter.ranks.rank, reporter.output.note, reporter.output.save)

    def enter_worker(self, target: object) -> None:
        loads_data = str(getattr(target, "__module__", "")).startswith("torch.utils.data.")
        self._trains = not (loads_data or _is_compile_worker())
        self._on_torch()

    def stop_checking(self, error: BaseException | None) -> None:
        self._engine_wrapper.restore()
        checker, self._checker = self._checker, None
        if checker is None:
            return
        from gradsafe_plugins.errors import GradSafeError
        from gradsafe_plugins.report.console import show_if_possible
        from gradsafe_plugins.session import checkers

        try:
            checkers.leave_all(error)
        except GradSafeError as stop:
            if self.job.note_shown(str(stop)):
                show_if_possible(f"gradsafe: {stop}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the job's checker during the block, in which pytest starts one for each test. Children still join."""
        from dataclasses import replace

        process_id, self._is_paused = os.getpid(), True
        if self._checker is not None:
            self._checker.stop()
        try:
            yield
        finally:
            if os.getpid() == process_id:
                self._is_paused = False
                if self._checker is None:
                    self._on_torch()
                else:  # the checker's reporter still writes to the job's report paths
                    self._checker.settings = replace(self._checker.settings, report_path=None)
                    self._checker.start(resume=True)

    def after_fork(self, forking_module: str) -> None:
        was_checking, self._is_paused = self._is_checking(), False
        self._checker = self.reporter = None
        self._thread = threading.get_ident()
        # A child of subprocess is about to run another program, and a child of multiprocessing calls `enter_worker`.
        if was_checking and forking_module.partition(".")[0] not in ("subprocess", "multiprocessing"):
            self._start_checking()

    def _is_checking(self) -> bool:
        return self._checker is not None or (self._is_paused and "torch" in sys.modules)

    def _on_torch(self) -> None:
        if self._is_paused or "torch" not in sys.modules:
            return
        trains = _may_train() if self._trains is None else self._trains
        if not trains:
            self._notice_backward()
        elif threading.get_ident() != self._thread:
            self.job.note_blind_spot(_OTHER_THREAD)
        elif self._checker is None:
            self._start_checking()

    def _start_checking(self) -> None:
        from gradsafe_plugins.checker import checker_for_job

        self._engine_wrapper.restore()
        self._checker, self.reporter = checker_for_job(self.job)
        atexit.register(lambda: self.stop_checking(_uncaught_error()))

    def _notice_backward(self) -> None:
        """Add a blind spot if a backward runs in this process, which has no checker."""
        from gradsafe_plugins._torch.engine import wrap_engine

        def on_backward(call: Any) -> Any:
            self._engine_wrapper.restore()
            self.job.note_blind_spot(_HELPER_TRAINED)
            return call.run()

        self._engine_wrapper.restore()
        self._engine_wrapper = Replacements()
        wrap_engine(self._engine_wrapper, on_backward)


def join_job(job_json: str) -> CheckedProcess:
    """Make this process and its children part of a job."""
    add_job_to(os.environ, job_json)
    process = CheckedProcess.current
    if process is None:
        process = CheckedProcess.current = CheckedProcess(job_json)
        process.begin()
    process.job_json = job_json
    return process


def join_inherited_job(job_json: str) -> None:
    """Join the job that this process found in its environment."""
    process = join_job(job_json)
    # The owner's process id means that `gradsafe run`'s program has called `os.exec*`. Testing the text avoids parsing.
    if f'"owner": {os.getpid()},' in job_json and process.job.is_intact and not process.job.awaits_verdict:
        from gradsafe_plugins.job.verdict import Verdict

        process.job.show_alive()
        Verdict(process).give_at_exit()


def _uncaught_error() -> BaseException | None:
    """Return the exception that ended the program, but not a failed test's, which pytest also puts in `sys`."""
    traceback = getattr(sys, "last_traceback", None)
    return getattr(sys, "last_value", None) if traceback and traceback.tb_frame.f_back is None else None


def _after_fork() -> None:
    caller = sys._getframe().f_back
    if CheckedProcess.current is not None:
        CheckedProcess.current.after_fork(caller.f_globals.get("__name__", "") if caller else "")


def _may_train() -> bool:
    """Return False in a launcher, in a compile worker, and in a worker that multiprocessing is still setting up."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _STARTS_WORKERS:
            return False
        # Under `python -m`, nothing but runpy knows the module until its packages are imported.
        runs_main = frame.f_code.co_name == "_run_module_as_main"
        if runs_main and f"{frame.f_locals.get('mod_name')}.".startswith(_LAUNCHERS):
            return False
        frame = frame.f_back
    return not (_is_compile_worker() or (sys.argv and os.path.basename(sys.argv[0]) in _LAUNCHER_COMMANDS))


def _is_compile_worker() -> bool:
    return bool(sys.argv) and os.path.basename(os.path.dirname(sys.argv[0])) == "compile_worker"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
