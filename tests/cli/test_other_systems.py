"""The command in Pythons that lack what Windows lacks, and the probes of raw memory on layouts that are unknown."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

from gradsafe_plugins._torch import Unsupported, raw_memory, saved_tensors, sequence_numbers, tensors

# Every Python of the job runs this first. Torch keeps its own view of the platform, or it would look for DLLs.
WITHOUT_POSIX = """
    import fcntl, os, signal, subprocess, sys, types

    def locking(descriptor, mode, count, lockf=fcntl.lockf):
        try:
            lockf(descriptor, mode)
        except BlockingIOError:
            raise PermissionError from None

    modes = {"LK_LOCK": fcntl.LOCK_EX, "LK_NBLCK": fcntl.LOCK_EX | fcntl.LOCK_NB, "LK_UNLCK": fcntl.LOCK_UN}
    windows = types.SimpleNamespace(platform="win32")
    lacking = {
        "os": "fork register_at_fork killpg setsid getpgid getpgrp getuid geteuid chown pread mkfifo uname wait",
        "signal": "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGCHLD alarm pthread_sigmask sigwait sigpending",
    }

    class View(types.ModuleType):
        def __getattribute__(self, name):
            real = sys.modules[super().__getattribute__("__name__")]
            if name in lacking.get(real.__name__, "").split():
                raise AttributeError(name)
            return "win32" if (real, name) == (sys, "platform") else getattr(real, name)

        def __setattr__(self, name, value):
            setattr(sys.modules[self.__name__], name, value)

    def import_as_on_windows(name, importer=None, *args, real=__import__, **kwargs):
        if str((importer or {}).get("__name__")).startswith("gradsafe_plugins"):
            if name in ("fcntl", "resource", "pwd", "termios"):
                raise ImportError(name)
            if name == "msvcrt":
                return types.SimpleNamespace(locking=locking, **modes)
            if name in ("os", "signal", "sys"):
                return View(name)
        return real(name, importer, *args, **kwargs)

    __builtins__["__import__"] = import_as_on_windows
"""
PROGRAM = """
    import multiprocessing, sys, torch

    def train():
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            h = weight.exp()
            h *= 2
            h.sum().backward()
            optimizer.step()

    if __name__ == "__main__" and "child" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=train)
        child.start()
        child.join()
    elif __name__ == "__main__":
        train()
"""


@pytest.fixture
def on_windows(write, gradsafe, monkeypatch):
    write("train.py", PROGRAM)
    if sys.platform != "win32":
        folder = write("startup/sitecustomize.py", WITHOUT_POSIX).parent
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))
    return gradsafe


def test_a_job_gives_one_verdict_without_posix(on_windows, python):
    probe = (
        "from gradsafe_plugins.job import file_locks as it; print(it._fcntl, bool(it._msvcrt), hasattr(it.os, 'fork'))"
    )
    assert python("-c", probe).stdout.split() == ["None", "True", "False"]
    result = on_windows("exec", "--report", "r.json", "--fail-on", "error", sys.executable, "train.py", "child")
    assert result.returncode == 1 and result.stderr.count("1 error (1 repaired)\n") == 1, result.stderr
    assert "h *= 2" in on_windows("report", "r.json").stdout


def test_fix_needs_consent_and_then_works_without_posix(on_windows):
    assert "--uncontained" in on_windows("fix", "train.py").stderr
    result = on_windows("fix", "--uncontained", "train.py")
    assert result.returncode == 0 and "\n+" in result.stdout, result.stderr


def test_a_lock_ends_with_its_process(on_windows, python):
    program = """
import subprocess, sys
from gradsafe_plugins.job.file_locks import is_locked, lock
holder = "from gradsafe_plugins.job.file_locks import lock; print(lock('it', True), flush=True); input()"
with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
    child.stdout.readline()
    print(is_locked("it"), lock("it", False))
    child.kill()
    child.wait()
print(is_locked("it"), lock("it", False))
"""
    assert python("-c", program).stdout.split() == ["True", "False", "False", "True"]


@pytest.mark.parametrize("address", [0, 8, 2**63, 2**64 - 64])
def test_memory_that_is_not_there_reads_as_zeros(address):
    word = ctypes.c_size_t(7)
    assert (raw_memory.words_at(ctypes.addressof(word)), raw_memory.words_at(address, 2)) == ([7], [0, 0])


@pytest.mark.parametrize("garbage", [0, 8, 2**63])
def test_no_pointer_is_followed_in_a_layout_that_is_unknown(garbage, monkeypatch):
    def read_elsewhere(address, count=1):
        return raw_memory.words_at(garbage, count) if count > 1 else [garbage]

    for module in (saved_tensors, sequence_numbers, tensors):
        monkeypatch.setattr(module, "words_at", read_elsewhere)
    for probe in (saved_tensors._size, sequence_numbers._offsets_on_old_torch):
        with pytest.raises(Unsupported):
            probe.__wrapped__()
    assert tensors._resizable_offset.__wrapped__() is None
    monkeypatch.setattr(saved_tensors, "_size", saved_tensors._size.__wrapped__)
    with pytest.raises(Unsupported):
        saved_tensors.unhook(saved_tensors.node_saving(torch.ones(1))._raw_saved_other, torch.ones(1))


def test_a_library_without_the_symbol_is_passed_over(monkeypatch, tmp_path):
    (tmp_path / "lib").mkdir()
    Path(tmp_path, "lib", "torch_cpu.lib").write_text("not a shared library")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
        patch.setattr(sequence_numbers, "RELEASE", (1, 13))
        assert sequence_numbers._counter_of_old_torch() is None
