"""Tells apart the processes that import torch but are not there to train. To start a checker takes them seconds."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Iterator

_LAUNCHER_COMMANDS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds")
_LAUNCHER_MODULES = (
    "torch.distributed.run.",
    "torch.distributed.launch.",
    "accelerate.commands.",
    "deepspeed.launcher.",
)
_STARTS_WORKERS = ("multiprocessing.spawn", "multiprocessing.forkserver")


def is_launcher() -> bool:
    """Asked while torch is being imported."""
    if os.path.basename(_script()) in _LAUNCHER_COMMANDS:
        return True
    # Under `python -m`, nothing but runpy knows the module until its packages are imported.
    mains = (frame.f_locals.get("mod_name") for frame in _frames() if frame.f_code.co_name == "_run_module_as_main")
    return any(f"{module}.".startswith(_LAUNCHER_MODULES) for module in mains)


def is_compile_worker() -> bool:
    return os.path.basename(os.path.dirname(_script())) == "compile_worker"


def awaits_target() -> bool:
    """Whether multiprocessing is still setting this process up, so that its work is not yet known."""
    return any(frame.f_globals.get("__name__") in _STARTS_WORKERS for frame in _frames())


def loads_data(target: object) -> bool:
    """Whether this is the target of a DataLoader's worker."""
    return str(getattr(target, "__module__", "")).startswith("torch.utils.data.")


def _script() -> str:
    return sys.argv[0] if sys.argv else ""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
