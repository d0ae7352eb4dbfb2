"""The process in which a trial runs, and the server that forks such processes."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import pickle
import random
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Sequence

import torch

from gradsafe_plugins._torch import dynamo, self_test
from gradsafe_plugins.fix import scratch
from gradsafe_plugins.fix.overlay import install_overlay
from gradsafe_plugins.fix.recorder import Recorder
from gradsafe_plugins.fix.runner import REQUEST, RESULT
from gradsafe_plugins.fix.scratch.entering import enter
from gradsafe_plugins.fix.trial import Outcome, Trial
from gradsafe_plugins.session import members
from gradsafe_plugins.settings import Settings


class _AlwaysRepairing(Settings):
    """The program's own Checker or adapter may ask for a stop, which would leave no run to compare an edit with."""

    def merged_with(self, inner: Settings) -> Settings:
        return super().merged_with(replace(inner, on_violation="patch", strict=False))


def main(arguments: Sequence[str]) -> None:
    mode, folder = arguments
    if mode == "serve":
        _serve(Path(folder))
    else:
        _prepare(Path(folder))
        _run_trial(Path(folder))


def _prepare(folder: Path) -> None:
    self_test.results()  # the slow imports
    if scratch.IS_AVAILABLE:
        enter(str(folder))


def _serve(folder: Path) -> None:
    """For each line read: fork a trial, and answer with its process id, then with its exit status."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _prepare(folder)
    while os.read(0, 1):
        child = os.fork()
        if child == 0:
            os.setsid()
            print(os.getpid(), file=answers)
            answers.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            _run_trial(folder)
        status = os.waitpid(child, 0)[1]
        print(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status), file=answers)


def _run_trial(folder: Path) -> NoReturn:
    process = os.getpid()

    def deliver(outcome: Outcome) -> NoReturn:
        if os.getpid() == process:
            partial = folder / f"{RESULT}.partial"
            partial.write_bytes(pickle.dumps(outcome))
            partial.replace(folder / RESULT)
        _exit(0)

    try:
        trial: Trial = pickle.loads((folder / REQUEST).read_bytes())
        if hasattr(signal, "alarm"):
            signal.alarm(math.ceil(trial.seconds) + 10)  # in case nobody is left to kill it
        os.chdir(trial.folder)
        install_overlay(trial.overlay)
        _seed()
        if trial.eager:
            dynamo.run_eagerly()
        settings = _AlwaysRepairing(check_iters="all", ignore=trial.ignore)
        member = members.prepare(trial, settings) if trial.checked else None
        recorder = Recorder(trial, member.session if member else None, deliver)
        if member:
            member.join()
        else:
            members.refuse_checkers()  # the program's own Checker or adapter would repair what the edit has missed
        error = trial.program.run().error
        if member:
            member.leave(error)
        recorder.finish(_describe(error) if error else "", has_ended=True)
    except BaseException:
        traceback.print_exc()
    _exit(1)


def _seed() -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    dynamo.draw_as_eager()
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy").random.seed(0)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it exited with {error.code!r}"
    return f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
