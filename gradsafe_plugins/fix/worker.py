"""This module is the process in which a trial runs, and on Linux the server that forks such processes.

runner.py starts it through boot.py. The process enters its containment, redirects reads of the edited files, and runs
the user's program under recorder.py.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import inspect
import io
import linecache
import math
import multiprocessing.process
import os
import pickle
import random
import signal
import sys
import tempfile
import tokenize
import traceback
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, NoReturn

import torch
import torch.utils.checkpoint

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import devices, dynamo, self_test
from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.fix import trackers
from gradsafe_plugins.fix.containment import paths_and_addresses_in
from gradsafe_plugins.fix.containment.project_copy import TooLargeError, real_paths_in
from gradsafe_plugins.fix.files import Files, line_origins
from gradsafe_plugins.fix.recorder import Recorder
from gradsafe_plugins.fix.runner import REQUEST, RESULT, RUN
from gradsafe_plugins.fix.trial import Line, Outcome, Trial
from gradsafe_plugins.report.model import MAX_STACK, Frame
from gradsafe_plugins.saved import pack_hook
from gradsafe_plugins.session import checkers
from gradsafe_plugins.settings import Settings


def main(mode: str, home: str) -> None:
    sys.dont_write_bytecode = True
    pack_hook.SAVE_DEPTH = MAX_STACK  # type: ignore[attr-defined]  # the line to edit may be far above an installed model
    if mode == "serve":
        _serve(Path(home))
    else:
        _run_trial(Path(home))


def _serve(home: Path) -> None:
    """Fork a trial for each byte on standard input, and answer with its process id and then its exit status."""
    from gradsafe_plugins.fix.containment import kernel  # only Linux can import it

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    tempfile.tempdir = str(home)  # Inductor chooses a folder there on import, which the trials must be able to write
    self_test.results()  # makes the slow imports once for all trials
    tempfile.tempdir = None
    kernel.set_option(kernel.CHILD_SUBREAPER)
    while os.read(0, 1):
        child = os.fork()
        if child == 0:
            os.setsid()
            print(os.getpid(), file=answers)
            answers.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            _run_trial(home)
        status = kernel.wait_for(child)
        kernel.end_descendants()
        print(status, file=answers)


def _run_trial(home: Path) -> NoReturn:
    def deliver(outcome: Outcome) -> NoReturn:
        partial = home / f"{RESULT}.partial"
        partial.write_bytes(pickle.dumps(outcome))
        partial.replace(home / RESULT)
        _exit(0)

    try:
        trial: Trial = pickle.loads((home / REQUEST).read_bytes())
        _run_contained(trial, str(home / RUN), deliver)
    except TooLargeError as error:
        deliver(Outcome(failure=str(error)))
    except BaseException:
        traceback.print_exc()
    _exit(1)


def _run_contained(trial: Trial, run: str, deliver: Callable[[Outcome], NoReturn]) -> None:
    origins = {path: line_origins(*versions) for path, versions in trial.files.items()}

    def unedited_line(file: str, line: int) -> Line:
        file = real_paths_in(file, run)
        return file, origins.get(os.path.realpath(file), {}).get(line, line)

    class TrialSettings(Settings):
        def merged_with(self, inner: Settings) -> Settings:
            # The program's own Checker may ask for a stop, which would leave no run to compare an edit with.
            return super().merged_with(replace(inner, on_violation="patch", strict=False))

        def ignores(self, rule: str, culprit: Frame | None) -> bool:
            return super().ignores(rule, culprit and Frame(*unedited_line(culprit.file, culprit.line)))

    program, copy = trial.program, trial.containment.enter(run)
    os.chdir(copy.path_of(trial.folder) if copy else trial.folder)
    vars(multiprocessing.process)["ORIGINAL_DIR"] = os.getcwd()  # where a spawned process looks for the script
    if copy:
        target, *arguments = map(copy.redirected, (program.target, *program.arguments))
        program = replace(program, target=target, arguments=tuple(arguments))
    if hasattr(signal, "alarm"):
        signal.alarm(math.ceil(trial.seconds) + 10)  # ends the trial even if `gradsafe fix` has died
    _read_edited_files(trial.files, lambda path: os.path.realpath(real_paths_in(os.path.abspath(path), run)))
    _set_up_torch(trial)
    settings = TrialSettings(check_iters="all", ignore=trial.ignore)
    member = checkers.prepare(trial, settings) if trial.checked else None
    recorder, process = Recorder(trial, member.session if member else None, unedited_line, deliver), os.getpid()
    if member:
        member.join()
    else:
        checkers.refuse_checkers()  # the program's own Checker or adapter would repair what the edit has missed
    with trackers.switched_off(run):
        error = program.run().error
    if os.getpid() != process:  # the program has forked
        _exit(0)
    if member:
        member.leave(error)
    recorder.outcome.error_names = list(paths_and_addresses_in(error))
    recorder.finish(_describe(error) if error else "", has_ended=True)


def _set_up_torch(trial: Trial) -> None:
    random.seed(0)
    torch.manual_seed(0)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy").random.seed(0)
    devices.use_repeatable_kernels(trial.is_strict)
    dynamo.draw_as_eager()
    if trial.eager:
        dynamo.run_eagerly()
    if not trial.checkpoints:  # torch's own modules have already imported `checkpoint` by name
        real = torch.utils.checkpoint.checkpoint
        for names in [vars(it) for it in list(sys.modules.values()) if type(it) is ModuleType]:
            names.update({name: _call_directly for name, value in names.items() if value is real})


@functools.wraps(torch.utils.checkpoint.checkpoint)
def _call_directly(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.utils.checkpoint.checkpoint`, and call the function with no recomputation."""
    if function is None:  # it is used as a decorator
        return lambda decorated: lambda *given, **named: _call_directly(decorated, *given, **named, **kwargs)
    # A reentrant checkpoint builds no graph, not even for its weights, unless an input needs gradient.
    has_graph = kwargs.get("use_reentrant") is False or any(torch.is_tensor(it) and it.requires_grad for it in args)
    options = {"preserve_rng_state", *(getattr(inspect.unwrap(_call_directly), "__kwdefaults__", None) or ())}
    with contextlib.nullcontext() if has_graph else torch.no_grad():
        return function(*args, **{name: value for name, value in kwargs.items() if name not in options})


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it exited with {error.code!r}"
    if isinstance(error, GradSafeError) and (stops := [it for it in error.report.findings if it.outcome == "stopped"]):
        return f"gradsafe stopped it for a {stops[0].rule} finding"
    return f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def _read_edited_files(files: Files, real_path: Callable[[Any], str]) -> None:
    """Make this process read the edited contents of `files` in place of those on disk, until it ends."""
    if not files:
        return
    for path in files:
        if not os.path.exists(path):  # a new module must be found; the working folder is a throwaway one
            new = Path(os.path.relpath(path, real_path(".")))
            new.parent.mkdir(parents=True, exist_ok=True)
            new.touch()

    def contents(path: object) -> bytes | None:
        versions = files.get(real_path(path)) if isinstance(path, (str, os.PathLike)) else None
        return versions[1] if versions else None

    def get_data(original: Callable[..., bytes], loader: SourceFileLoader, path: str) -> bytes:
        data = contents(path)
        return original(loader, path) if data is None else data

    def get_code(original: Callable[..., Any], loader: SourceFileLoader, fullname: str) -> Any:
        path = loader.get_filename(fullname)
        data = contents(path)
        # The cached bytecode is that of the file on disk.
        return original(loader, fullname) if data is None else compile(data, path, "exec", dont_inherit=True)

    def open_file(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        data = contents(file) if mode in ("r", "rt", "rb") else None
        if data is None:
            return original(file, mode, *args, **kwargs)
        copy = io.BytesIO(data)
        copy.name = os.fspath(file)
        if mode == "rb":
            return copy
        options = {**dict(zip(("buffering", "encoding", "errors", "newline"), args)), **kwargs}
        return io.TextIOWrapper(copy, options.get("encoding"), options.get("errors"), options.get("newline"))

    replacements = Replacements()  # never restored, since the process ends with the trial
    replacements.wrap(SourceFileLoader, "get_data", get_data)
    replacements.wrap(SourceFileLoader, "get_code", get_code)
    # TorchScript and the findings read source through tokenize; runpy and config loaders open the file themselves.
    replacements.wrap(builtins, "open", open_file)
    replacements.replace(io, "open", builtins.open)
    replacements.replace(tokenize, "_builtin_open", builtins.open)
    replacements.replace(io, "open_code", lambda path: open_file(open, path, "rb"))
    linecache.clearcache()
