"""Runs a command as a child, so that signals and the exit status pass as if gradsafe were not in between.

Ctrl-C and schedulers signal a whole process group, and the command must not get such a signal twice: to Lightning and
torchrun, a second one means to give up their clean-up. So a witness in the same group tells which signals it got too.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Mapping, Sequence

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_WITNESS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "witness.py")


def run_command(words: Sequence[str], environment: Mapping[str, str], folder: str) -> int:
    """Its exit status; or minus the signal that ended it. If we are killed, it is ended and `folder` is removed."""
    if sys.platform == "win32" or not hasattr(signal, "pthread_sigmask"):
        # There Ctrl-C goes to every process of the console, and the command decides what comes of it.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(words, env=environment)
    # A signal that is ignored, as under nohup, stays ignored in the command.
    signals = [signal.Signals[name] for name in _PASSED_ON if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        with _start_witness() as witness:
            command = subprocess.Popen(
                words,
                env=environment,
                close_fds=False,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
            )
            _ask(witness, f"guard {command.pid} {os.fsencode(folder).hex()}")
            status = _wait(command, witness, signals)
            _ask(witness, "done")
        return status
    finally:
        # Those still pending were meant for the command. A second Ctrl-C must not cut the verdict short either.
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_as(status: int) -> int:
    """Die of the command's signal, as shells expect. Otherwise return the status to exit with."""
    if status < 0 and sys.platform != "win32":
        with suppress(ImportError):
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's core file
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status


def _start_witness() -> subprocess.Popen[bytes]:
    """It inherits the blocked signals. Its text goes through the pipe, so that `pkill -f gradsafe` leaves it alone."""
    with open(_WITNESS, encoding="utf-8") as file:
        source = file.read()
    command = [sys.executable, "-I", "-S", "-c", "exec(bytes.fromhex(input()))"]
    witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    _ask(witness, source.encode().hex())
    return witness


def _ask(witness: subprocess.Popen[bytes], request: str) -> bytes:
    assert witness.stdin and witness.stdout
    with suppress(BrokenPipeError):
        witness.stdin.write(f"{request}\n".encode())
    return witness.stdout.readline().strip()


def _wait(command: subprocess.Popen[bytes], witness: subprocess.Popen[bytes], signals: list[signal.Signals]) -> int:
    signal.signal(signal.SIGCHLD, lambda *_: None)  # some systems drop a signal whose default is to be ignored
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while command.poll() is None:
        number = signal.sigwait([*signals, signal.SIGCHLD])
        if number == signal.SIGCHLD:
            continue
        went_to_group = _ask(witness, f"got {int(number)}") == b"yes"
        with suppress(ProcessLookupError):
            if not (went_to_group and os.getpgid(command.pid) == os.getpgrp()):
                command.send_signal(number)
    return command.returncode
