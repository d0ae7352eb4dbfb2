"""One process's part in a job: a checker that starts once the process has imported torch, if it ever does."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, Iterator

from gradsafe_plugins._python.import_watch import after_imports
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.integrations.unedited import attach_when_imported
from gradsafe_plugins.job import children

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker
    from gradsafe_plugins.job.folder import Job
    from gradsafe_plugins.session.reporter import Reporter

_OTHER_THREAD = "torch was not first imported by the main thread; import it there to be checked"
_HELPER_TRAINED = "a backward ran unchecked, in a launcher, a DataLoader's worker or a worker that was still starting"

_followers: list[Follower] = []  # one, or none
# Processes that import torch, but are not there to train. To start a checker would take them seconds.
_LAUNCHER_COMMANDS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds")
_LAUNCHER_MODULES = (
    "torch.distributed.run.",
    "torch.distributed.launch.",
    "accelerate.commands.",
    "deepspeed.launcher.",
)
_STARTS_WORKERS = ("multiprocessing.spawn", "multiprocessing.forkserver")


class Follower:
    """Lives from `follow` to `leave`. A forked child goes on with its parent's, and starts a checker of its own."""

    def __init__(self, ticket: str) -> None:
        self.ticket = ticket
        self.reporter: Reporter | None = None
        self._checker: Checker | None = None
        self._trains: bool | None = None  # None until the process's role is known
        self._stands_aside = False
        self._thread = threading.get_ident()
        self._wrappers = Replacements()
        self._lookout = Replacements()  # for a backward in a process that was taken not to train
        self._undo = ExitStack()

    @property
    def job(self) -> Job:
        from gradsafe_plugins.job.folder import Job

        return Job.from_ticket(self.ticket)

    def begin(self) -> None:
        wrappers, on_blind = self._wrappers, self._note_blind_spot
        self._undo.callback(wrappers.restore)
        waits = {
            "subprocess": lambda: children.wrap_subprocess(wrappers, lambda: self.ticket, on_blind),
            "multiprocessing.process": lambda: children.wrap_multiprocessing(
                wrappers, lambda: self.ticket, on_blind, self._enter_worker, self.stop_checking
            ),
            "torch": self._on_torch,
        }
        self._undo.enter_context(attach_when_imported(self._is_checking))
        self._undo.enter_context(after_imports(waits.items()))

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Meanwhile the program starts checkers in place of the job's. Its children are still followed."""
        checker, process = self._checker, os.getpid()
        self._stands_aside = True
        if checker is not None:
            checker.stop()
        try:
            yield
        finally:
            if os.getpid() == process:
                self._stands_aside = False
                self._resume()

    def _resume(self) -> None:
        if self._checker is not None:
            from dataclasses import replace  # slow to load, and every process of a job loads this module

            # Its reporter still has the job's paths.
            self._checker.settings = replace(self._checker.settings, report_path=None)
            self._checker.start(resume=True)
        elif "torch" in sys.modules:
            self._on_torch()

    def _is_checking(self) -> bool:
        return self._checker is not None or (self._stands_aside and "torch" in sys.modules)

    def stop_checking(self, error: BaseException | None) -> None:
        """The process's work has ended, with `error` if it failed. So do the program's own checkers."""
        self._lookout.restore()
        checker, self._checker = self._checker, None
        if checker is None:
            return
        from gradsafe_plugins.errors import GradSafeError
        from gradsafe_plugins.report.console import show_if_possible
        from gradsafe_plugins.session import checkers

        try:
            checkers.leave_all(error)
        except GradSafeError as last_verdict:
            if self.job.note_shown(str(last_verdict)):
                show_if_possible(f"gradsafe: {last_verdict}")

    def leave(self) -> None:
        """From now on, neither this process nor its new children are part of the job."""
        self._undo.close()
        self._lookout.restore()
        children.withhold(os.environ)
        _followers.clear()

    def after_fork(self, forked_by: str) -> None:
        was_checking, self._stands_aside = self._is_checking(), False
        self._checker = self.reporter = None
        self._thread = threading.get_ident()
        # One of these is about to run another program, and the other will say what its child is for.
        if was_checking and forked_by.partition(".")[0] not in ("subprocess", "multiprocessing"):
            self._start_checking()

    def _enter_worker(self, target: object) -> None:
        self._trains = not (_loads_data(target) or _is_compile_worker())
        if "torch" in sys.modules:
            self._on_torch()

    def _on_torch(self) -> None:
        if self._stands_aside:
            return
        trains = self._trains
        if trains is None:
            trains = not (_awaits_target() or _is_launcher() or _is_compile_worker())
        if not trains:
            self._look_out()
        elif threading.get_ident() != self._thread:
            self._note_blind_spot(_OTHER_THREAD)
        elif self._checker is None:
            self._start_checking()

    def _start_checking(self) -> None:
        from gradsafe_plugins.checker import checker_for_job

        self._lookout.restore()
        self._checker, self.reporter = checker_for_job(self.job)
        atexit.register(lambda: self.stop_checking(_uncaught_error()))

    def _look_out(self) -> None:
        from gradsafe_plugins._torch.engine import wrap_engine

        def admit(call: Any) -> Any:
            self._lookout.restore()
            self._note_blind_spot(_HELPER_TRAINED)
            return call.run()

        self._lookout.restore()
        self._lookout = Replacements()
        wrap_engine(self._lookout, admit)

    def _note_blind_spot(self, text: str) -> None:
        self.job.note_blind_spot(text)


def current() -> Follower | None:
    return _followers[0] if _followers else None


def follow(ticket: str) -> Follower:
    """Make this process and its children part of a job."""
    children.hand_on(ticket, os.environ)
    follower = current()
    if follower is None:
        follower = Follower(ticket)
        _followers.append(follower)
        follower.begin()
    follower.ticket = ticket
    return follower


def follow_until_exit(ticket: str) -> None:
    """For a process that inherited its job."""
    follower = follow(ticket)
    # The program of a `gradsafe run` has replaced itself by `exec`. A look at the text spares the others its parsing.
    if f'"owner": {os.getpid()},' in ticket and follower.job.is_intact and not follower.job.awaits_verdict:
        from gradsafe_plugins.job.verdict import Verdict

        follower.job.take_charge()
        atexit.register(Verdict(follower.job, follower).give_at_exit)


def _uncaught_error() -> BaseException | None:
    """The one that ended the program. pytest stores a failed test's in the same place."""
    traceback = getattr(sys, "last_traceback", None)
    return getattr(sys, "last_value", None) if traceback and traceback.tb_frame.f_back is None else None


def _after_fork() -> None:
    caller = sys._getframe().f_back
    for follower in _followers:
        follower.after_fork(caller.f_globals.get("__name__", "") if caller else "")


def _is_launcher() -> bool:
    """Asked while torch is being imported."""
    if os.path.basename(_script()) in _LAUNCHER_COMMANDS:
        return True
    # Under `python -m`, nothing but runpy knows the module until its packages are imported.
    mains = (frame.f_locals.get("mod_name") for frame in _frames() if frame.f_code.co_name == "_run_module_as_main")
    return any(f"{module}.".startswith(_LAUNCHER_MODULES) for module in mains)


def _is_compile_worker() -> bool:
    return os.path.basename(os.path.dirname(_script())) == "compile_worker"


def _awaits_target() -> bool:
    """Whether multiprocessing is still setting this process up, so that its work is not yet known."""
    return any(frame.f_globals.get("__name__") in _STARTS_WORKERS for frame in _frames())


def _loads_data(target: object) -> bool:
    """Whether this is the target of a DataLoader's worker."""
    return str(getattr(target, "__module__", "")).startswith("torch.utils.data.")


def _script() -> str:
    return sys.argv[0] if sys.argv else ""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
