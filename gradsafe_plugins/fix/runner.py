"""This module runs each trial in a process of its own, and removes what it has written.

The other side is worker.py. The two exchange pickles in a temporary folder.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

from gradsafe_plugins.fix.containment.project_copy import real_paths_in, remove
from gradsafe_plugins.fix.trial import Outcome, Trial
from gradsafe_plugins.report.phrases import counted

REQUEST, RESULT, OUTPUT, RUN = "trial.pickle", "outcome.pickle", "output.txt", "run"

_OUTPUT_BYTES = 4000
_BOOT = os.path.join(os.path.dirname(__file__), "boot.py")
# All trials share these caches, so that each kernel is compiled once.
_COMPILER_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR TORCH_EXTENSIONS_DIR CUDA_CACHE_PATH NUMBA_CACHE_DIR CUPY_CACHE_DIR"
)


class Runner:
    """A Runner runs trials. On Linux it forks them from a server that has imported torch and nothing of the user's."""

    def __init__(self, fork: bool = sys.platform == "linux") -> None:
        self._fork = fork
        self._server: subprocess.Popen[bytes] | None = None
        self._home = os.path.realpath(tempfile.mkdtemp(prefix="gradsafe-fix-"))

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stop_server()
            remove(self._home)
        finally:  # Ctrl-C may have interrupted the first removal
            remove(self._home)

    def run(self, trial: Trial) -> Outcome:
        request, result, output, run = (Path(self._home, name) for name in (REQUEST, RESULT, OUTPUT, RUN))
        remove(str(run))
        request.write_bytes(pickle.dumps(trial))
        result.unlink(missing_ok=True)
        output.write_bytes(b"")
        with trial.containment.emptying_scratch_folders():
            status = self._run_forked(trial.seconds) if self._fork else self._run_spawned(trial.seconds)

        if result.exists():
            outcome: Outcome = pickle.loads(result.read_bytes())
        elif status is None:
            outcome = Outcome(failure=f"it was still running after {trial.seconds:.0f} s; --timeout allows more")
        elif status < 0 or status > 128:
            outcome = Outcome(failure=f"it died of signal {abs(status) % 128}")
        else:
            outcome = Outcome(failure=f"it exited with status {status}")
        with output.open("rb") as stream:
            stream.seek(max(0, output.stat().st_size - _OUTPUT_BYTES))
            outcome.output = stream.read().decode(errors="replace")
        return _with_real_paths(outcome, str(run))

    def _run_spawned(self, seconds: float) -> int | None:
        process = self._start("once", stdin=subprocess.DEVNULL)
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            _kill_group(process.pid)
            process.kill()
            process.wait()

    def _run_forked(self, seconds: float) -> int | None:
        """Have the server fork a trial, and return its exit status, or None if it ran out of time."""
        if self._server is None:
            self._server = self._start("serve", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        server = self._server
        assert server.stdin and server.stdout
        with contextlib.suppress(BrokenPipeError):
            server.stdin.write(b"\n")
        child = server.stdout.readline()
        if not child:
            self._stop_server()
            return server.returncode
        in_time = False
        try:
            in_time = bool(select.select([server.stdout], [], [], seconds)[0])
        finally:
            if not in_time:
                _kill_group(int(child))
            status = server.stdout.readline()  # comes once all of the trial's processes are gone
        return int(status or 1) if in_time else None

    def _start(self, mode: str, **streams: Any) -> subprocess.Popen[bytes]:
        caches = {name: os.path.join(self._home, name.lower()) for name in _COMPILER_CACHES.split()}
        environment = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ, **caches}
        with open(Path(self._home, OUTPUT), "ab") as output:
            return subprocess.Popen(
                [sys.executable, _BOOT, mode, self._home],
                env=environment,
                bufsize=0,
                start_new_session=True,
                **{"stdout": output, "stderr": output, **streams},
            )

    def _stop_server(self) -> None:
        if self._server is not None:
            with self._server:
                self._server.kill()
            self._server = None


class CannotGoOn(Exception):
    """No further edit can be checked, and the message says why."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output  # the end of the program's output, if it failed


class Runs:
    """This class numbers and announces the trials of one search, and ends it at `--max-runs`."""

    def __init__(self, runner: Runner, allowed: int, tell: Callable[[str], None]) -> None:
        self.tell = tell
        self._runner, self._allowed, self._count = runner, allowed, 0

    def run(self, purpose: str, trial: Trial) -> Outcome:
        if self._count == self._allowed:
            raise CannotGoOn(f"--max-runs allows only {counted(self._allowed, 'run')}")
        self._count += 1
        self.tell(f"run {self._count}: {purpose}")
        return self._runner.run(trial)


def _with_real_paths(outcome: Outcome, run: str) -> Outcome:
    """Replace paths into the project's copy with the originals. Pickling is a way to visit every nested string."""

    class Writer(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return real_paths_in(value, run) if type(value) is str and run in value else None

    class Loader(pickle.Unpickler):
        def persistent_load(self, text: str) -> str:
            return text

    stream = io.BytesIO()
    Writer(stream).dump(outcome)
    restored: Outcome = Loader(io.BytesIO(stream.getvalue())).load()
    return restored


def _kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
    else:
        with contextlib.suppress(OSError):  # Windows has no process groups, but can end a tree of processes
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader)], capture_output=True)
