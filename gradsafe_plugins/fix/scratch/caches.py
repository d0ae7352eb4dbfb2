"""The writes that reach the disk on purpose: those of compilers and downloaders to their own caches.

A compiler runs other programs, which must find its files, and a download should not be repeated in every run. Who
writes decides, since a cache's folder can be set to one that also holds the user's files.
"""

from __future__ import annotations

import os
import sys
from types import FrameType

_COMPILERS = (
    "torch._inductor.",
    "torch._functorch._aot_autograd.autograd_cache.",
    "torch.utils.cpp_extension.",
    "torch.utils.file_baton.",
    "triton.",
)
_HUGGING_FACE = ("huggingface_hub.", "datasets.", "transformers.dynamic_module_utils.")
# These act for their caller.
_GO_BETWEENS = ("gradsafe_plugins.fix.", "os.", "pathlib.", "shutil.", "tempfile.", "zipfile.", "tarfile.")
_GO_BETWEENS += ("contextlib.", "filelock.", "fsspec.", "torch.utils._filelock.")  # type: ignore[assignment]


def is_being_filled(path: str) -> bool:
    """Whether the code that is about to change `path` keeps a cache there."""
    writer = _writer()
    if writer.startswith(_COMPILERS):
        return True
    if writer == "torch.hub.":
        folders = [sys.modules["torch.hub"].get_dir()]
    elif writer.startswith(_HUGGING_FACE):
        user = os.environ.get("XDG_CACHE_HOME", "~/.cache")
        home = os.environ.get("HF_HOME", f"{user}/huggingface")
        kinds = "hub", "datasets", "modules"
        folders = [os.environ.get(f"HF_{kind.upper()}_CACHE", f"{home}/{kind}") for kind in kinds]
    else:
        return False
    return any(f"{path}/".startswith(f"{os.path.realpath(os.path.expanduser(folder))}/") for folder in folders)


def _writer() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(_GO_BETWEENS):
            return module
        frame = frame.f_back
    return ""
