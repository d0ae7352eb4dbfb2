"""A process of a job passes the job on to its children, in two environment variables.

GRADSAFE_JOB describes the job, and PYTHONPATH leads to boot/sitecustomize.py, which joins it. Every Python process of
the job loads this module as it starts, and most of them never train, so whatever is slow to load is imported late.
"""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, MutableMapping, NamedTuple

from gradsafe_plugins._python.import_watch import Awaited, after_imports
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.job import BOOT

if TYPE_CHECKING:
    from gradsafe_plugins.job.folder import Job
    from gradsafe_plugins.report.model import Report

ISOLATED = "a Python was started with -I, -E or -S, which keeps gradsafe out of it"


class OwnRun(NamedTuple):
    """An OwnRun holds what verdict.py needs from the checker that ran in the command's own process."""

    report: Report
    rank: int | None
    log: Callable[[str], None]
    save: Callable[[Report], None]


class JobProcess(ABC):
    """A JobProcess passes the job on to this process's children. Its subclass CheckedProcess adds the checker."""

    def __init__(self, job_json: str) -> None:
        self.job_json = job_json
        self._wrappers = Replacements()
        self._undo = ExitStack()

    @property
    def job(self) -> Job:
        from gradsafe_plugins.job.folder import Job

        return Job.from_json(self.job_json)

    @abstractmethod
    def own_run(self) -> OwnRun | None:
        """Return what this process has checked, or None if it never started a checker."""

    @abstractmethod
    def enter_worker(self, target: object) -> None:
        """Prepare a child of multiprocessing, which is about to call `target`."""

    @abstractmethod
    def stop_checking(self, error: BaseException | None) -> None:
        """Stop all checkers, since the process's work has ended. `error` is the exception that ended it, if any."""

    def wait_for_imports(self, *others: Awaited) -> None:
        """Wrap subprocess and multiprocessing once imported, since a program may give a child its own environment."""
        awaited = [("subprocess", self._wrap_subprocess), ("multiprocessing.process", self._wrap_multiprocessing)]
        self._undo.enter_context(after_imports([*awaited, *others]))

    def leave(self) -> None:
        """Take this process, and the children that it starts from now on, out of the job."""
        self._undo.close()
        self._wrappers.restore()
        if os.environ.pop("GRADSAFE_JOB", None) is not None:
            os.environ["PYTHONPATH"] = os.pathsep.join(_users_path(os.environ))
            if not os.environ["PYTHONPATH"]:
                del os.environ["PYTHONPATH"]

    def _wrap_subprocess(self) -> None:
        self._wrappers.wrap(sys.modules["subprocess"].Popen, "__init__", self._start_subprocess)

    def _wrap_multiprocessing(self) -> None:
        base = sys.modules["multiprocessing.process"].BaseProcess
        self._wrappers.wrap(base, "start", self._start_worker)
        self._wrappers.wrap(base, "_bootstrap", self._run_worker)

    def _start_subprocess(self, initialize: Callable[..., None], popen: object, /, *args: Any, **kwargs: Any) -> None:
        if len(args) <= 10:  # `env`, Popen's eleventh argument, was not passed by position
            environment: MutableMapping[str, str] = os.environ
            if kwargs.get("env") is not None:
                environment = kwargs["env"] = {os.fsdecode(name): value for name, value in kwargs["env"].items()}
            add_job_to(environment, self.job_json)
            if ignores_environment(args[0] if args else kwargs.get("args")):
                self.job.note_blind_spot(ISOLATED)
        initialize(popen, *args, **kwargs)

    def _start_worker(self, start: Callable[..., None], worker: Any) -> None:
        add_job_to(os.environ, self.job_json)
        start(worker)
        is_forked = type(worker._popen).__module__.endswith("popen_fork")
        if not is_forked and (sys.flags.ignore_environment or sys.flags.no_site):  # a new Python gets the same flags
            self.job.note_blind_spot(ISOLATED)

    def _run_worker(self, bootstrap: Callable[..., Any], worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a multiprocessing child, and then stop its checkers, since such a child may skip atexit handlers."""
        run, errors = worker.run, []

        def run_and_keep_error() -> None:
            del worker.run
            try:
                self.enter_worker(getattr(worker, "_target", None))
                run()
            except BaseException as error:
                errors.append(error)
                raise

        worker.run = run_and_keep_error
        try:
            return bootstrap(worker, *args, **kwargs)
        finally:
            self.stop_checking(errors.pop() if errors else None)


def add_job_to(environment: MutableMapping[str, str], job_json: str) -> None:
    """Make a Python that starts with this environment join the job."""
    environment["GRADSAFE_JOB"] = job_json
    environment["PYTHONPATH"] = os.pathsep.join([BOOT, *_users_path(environment)])


def _users_path(environment: MutableMapping[str, str]) -> list[str]:
    path = os.fsdecode(environment.get("PYTHONPATH", ""))
    return [entry for entry in path.split(os.pathsep) if entry != BOOT] if path else []


def ignores_environment(command: object) -> bool:
    """Return whether the command starts a script or module in a Python that reads no PYTHONPATH or sitecustomize."""
    if not (isinstance(command, (list, tuple)) and command and os.path.basename(str(command[0])).startswith("python")):
        return False
    flags = ""
    words = map(str, command[1:])
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif not word.startswith("-") or word.endswith("m"):
            return bool(set(flags + word * word.startswith("-")) & set("IES"))
        elif word.endswith("c"):
            break  # libraries run `python -I -c ...` only to query the interpreter
        elif word[1:2] not in ("W", "X", "-"):
            flags += word
    return False
