"""Runs each trial in a process of its own, over an empty scratch layer."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from gradsafe_plugins.fix.scratch.folder import ScratchFolder
from gradsafe_plugins.fix.trial import Outcome, Trial

REQUEST, RESULT, OUTPUT = "trial.pickle", "outcome.pickle", "output.txt"

_OUTPUT_BYTES = 4000
_BOOT = os.path.join(os.path.dirname(__file__), "boot.py")


class Runner:
    """On Linux, trials are forked from a server that has imported torch and nothing of the user's."""

    def __init__(self, fork: bool = sys.platform == "linux") -> None:
        self._fork = fork
        self._server: subprocess.Popen[bytes] | None = None
        self.scratch = ScratchFolder()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stop_server()
        finally:
            self.scratch.remove()

    def run(self, trial: Trial) -> Outcome:
        request, result, output = (Path(self.scratch.path, name) for name in (REQUEST, RESULT, OUTPUT))
        self.scratch.reset()
        request.write_bytes(pickle.dumps(trial))
        result.unlink(missing_ok=True)
        output.write_bytes(b"")
        status = self._run_forked(trial.seconds) if self._fork else self._run_spawned(trial.seconds)

        if result.exists():
            outcome: Outcome = pickle.loads(result.read_bytes())
        elif status is None:
            outcome = Outcome(failure=f"it was still running after {trial.seconds:.0f} s")
        else:
            outcome = Outcome(
                failure=f"it died of signal {-status}" if status < 0 else f"it exited with status {status}"
            )
        with output.open("rb") as stream:
            stream.seek(max(0, output.stat().st_size - _OUTPUT_BYTES))
            outcome.output = stream.read().decode(errors="replace")
        return outcome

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
        try:
            in_time = select.select([server.stdout], [], [], seconds)[0]
        finally:
            _kill_group(int(child))  # also its data loader's workers
            status = server.stdout.readline()
        return int(status or 1) if in_time else None

    def _start(self, mode: str, **streams: Any) -> subprocess.Popen[bytes]:
        environment = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ}
        with open(Path(self.scratch.path, OUTPUT), "ab") as output:
            return subprocess.Popen(
                [sys.executable, _BOOT, mode, self.scratch.path],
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


def _kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
