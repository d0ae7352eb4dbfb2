"""`gradsafe exec` runs its command here, so that signals and the exit status pass as if gradsafe were not in between.

Ctrl-C and schedulers signal a whole process group, and the command must not get such a signal twice: to Lightning and
torchrun, a second signal means to give up their clean-up. So signal_listener.py runs in the same group. If the
listener got a signal too, then so did the command, and gradsafe does not pass it on.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Mapping, Sequence

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")


def run_command(words: Sequence[str], environment: Mapping[str, str], folder: str) -> int:
    """Return the exit status, or minus the fatal signal. If gradsafe is killed, end the command and remove `folder`."""
    if sys.platform == "win32" or not hasattr(signal, "pthread_sigmask"):
        # On Windows, Ctrl-C goes to every process of the console, so leave it to the command.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(words, env=environment)
    # A signal that is ignored, as under nohup, stays ignored in the command.
    signals = [signal.Signals[name] for name in _PASSED_ON if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        with _start_listener() as listener:  # it inherits the blocked signals
            command = subprocess.Popen(
                words,
                env=environment,
                close_fds=False,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
            )
            _ask(listener, f"guard {command.pid} {os.fsencode(folder).hex()}")
            status = _wait(command, listener, signals)
            _ask(listener, "done")
        return status
    finally:
        # Drop pending signals, which were meant for the command. A second Ctrl-C must not cut the last line off either.
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_as(status: int) -> int:
    """If a signal killed the command, kill this process with it too, as shells expect. Otherwise return `status`."""
    if status < 0 and sys.platform != "win32":
        with suppress(ImportError):
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would overwrite the command's
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status


def _start_listener() -> subprocess.Popen[bytes]:
    """Start signal_listener.py from a pipe. With its path as an argument, `pkill -f gradsafe` would signal it too."""
    command = [sys.executable, "-I", "-S", "-c", "exec(bytes.fromhex(input()))"]
    listener = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    _ask(listener, Path(__file__).with_name("signal_listener.py").read_bytes().hex())
    return listener


def _ask(listener: subprocess.Popen[bytes], request: str) -> bytes:
    assert listener.stdin and listener.stdout
    with suppress(BrokenPipeError):
        listener.stdin.write(f"{request}\n".encode())
    return listener.stdout.readline().strip()


def _wait(command: subprocess.Popen[bytes], listener: subprocess.Popen[bytes], signals: list[signal.Signals]) -> int:
    """Wait for the command's status, and pass on each signal that was sent to gradsafe alone."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # some systems drop a signal whose default is to be ignored
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while command.poll() is None:
        number = signal.sigwait([*signals, signal.SIGCHLD])
        if number == signal.SIGCHLD:
            continue
        went_to_group = _ask(listener, f"got {int(number)}") == b"yes"
        with suppress(ProcessLookupError):
            if not (went_to_group and os.getpgid(command.pid) == os.getpgrp()):
                command.send_signal(number)
    return command.returncode
