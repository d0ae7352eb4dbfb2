"""Compiles the backend against the installed torch, once."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("backend.cpp")
CACHE = Path(__file__).resolve().parents[2] / "build" / "second_device"
TORCH_MAJOR = int(torch.__version__.split(".")[0])


class NoCompiler(RuntimeError):
    """The backend is not built, and this machine cannot build it."""


def library():
    """The path of the shared library. Of several processes that ask at once, one builds it and the others wait."""
    flags = [
        *("-O0", "-shared", "-fPIC", "-w", "-std=c++20" if TORCH_MAJOR >= 2 else "-std=c++14"),
        f"-DTORCH_MAJOR={TORCH_MAJOR}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    digest = hashlib.sha256(SOURCE.read_bytes() + " ".join(flags).encode()).hexdigest()[:16]
    target = CACHE / f"torch-{torch.__version__}-{digest}.so"
    if not target.exists():
        import fcntl  # here, since every test loads this module, also on Windows

        CACHE.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _compile(flags, target)
    return target


def _compile(flags, target):
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        raise NoCompiler(f"no C++ compiler {compiler!r} to build the second device: install g++ or set CXX")
    home, unfinished = Path(torch.__file__).parent, target.with_suffix(".part")
    paths = [f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    command = [compiler, *flags, *paths, str(SOURCE), "-lc10", "-ltorch_cpu", "-o", str(unfinished)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the second device did not compile:\n{' '.join(command)}\n{result.stderr}")
    unfinished.replace(target)
