"""Libraries that open a path in native code are handed the path of the layer's file instead."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any, Callable, NamedTuple

from gradsafe_plugins.fix.scratch import real
from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.stand_ins import StandIn, rebind
from gradsafe_plugins.fix.scratch.storage import TooLargeError
from gradsafe_plugins.fix.scratch.view import NOWHERE

READ, UPDATE, WRITE = os.O_RDONLY, os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC
FILL = -1  # the path is a folder, in which files are created
# By which these calls take their path.
_KEYWORDS = ("filename", "file_name", "file", "folder", "path", "name", "source", "where", "f", "arg")
_MODES = {"r": READ, "r+": os.O_RDWR, "w": WRITE, "x": UPDATE | os.O_EXCL, "w-": UPDATE | os.O_EXCL}


class Call(NamedTuple):
    """A function, class or method that opens a path."""

    name: str
    flags: int | Callable[..., int]  # or a function of the arguments after the path
    position: int = 0  # of the path


def _if_shared(shared: bool = False, *args: Any, **kwargs: Any) -> int:
    return UPDATE if shared else READ


def _by_mode(mode: str | None = "r", *args: Any, **kwargs: Any) -> int:
    return _MODES.get((mode or "r").replace("b", ""), UPDATE)


CALLS = {
    "torch": [
        Call("PyTorchFileWriter.__init__", WRITE, 1),
        Call("PyTorchFileReader.__init__", READ, 1),
        Call("ScriptModule.save", WRITE, 1),
        Call("ScriptFunction.save", WRITE, 1),
        Call("import_ir_module", READ, 1),
        Call("UntypedStorage.from_file", _if_shared),
        Call("from_file", _if_shared),
    ],
    "torch.autograd.profiler": [Call("profile.export_chrome_trace", WRITE, 1)],
    "torch.distributed": [Call("FileStore.__init__", UPDATE, 1)],
    "safetensors": [Call("serialize_file", WRITE, 1), Call("safe_open", READ)],
    "tokenizers": [Call("Tokenizer.save", WRITE, 1), Call("Tokenizer.from_file", READ)],
    "tokenizers.models": [Call("Model.save", FILL, 1)],
    "cv2": [
        *(Call(name, WRITE) for name in ("imwrite", "imwritemulti", "VideoWriter")),
        *(Call(name, READ) for name in ("imread", "imreadmulti", "VideoCapture")),
    ],
    "torchvision.io.image": [Call("write_file", WRITE), Call("read_file", READ), Call("decode_image", READ)],
    "h5py": [Call("File.__init__", _by_mode, 1)],
    "pyarrow": [Call("memory_map", _by_mode), Call("OSFile", _by_mode)],
    "pyarrow.parquet": [
        Call("ParquetWriter.__init__", WRITE, 1),
        Call("ParquetFile.__init__", READ, 1),
        *(Call(name, READ) for name in ("read_table", "read_schema", "read_metadata")),
    ],
    "soundfile": [Call("SoundFile.__init__", _by_mode, 1)],
    "ctypes": [Call("CDLL.__init__", READ, 1)],
}

_thread = threading.local()


def install(layer: Layer, calls: list[Call], module: Any) -> None:
    replaced: list[tuple[Any, Any]] = []
    for call in calls:
        *outer, name = call.name.split(".")
        owner = getattr(module, outer[0], None) if outer else module
        original = getattr(owner, name, None)
        if original is None or isinstance(original, StandIn):
            continue
        redirected = _redirected(layer, call, original)
        if outer and call.position:
            setattr(owner, name, functools.wraps(original)(redirected))
        elif outer:
            setattr(owner, name, StandIn(original, redirected))
        elif isinstance(original, FunctionType):
            replaced.append((original, functools.wraps(original)(redirected)))
        else:
            replaced.append((original, StandIn(original, redirected)))
    if replaced:
        rebind(replaced)


def keep_tensorboard_in_python(compat: Any) -> None:
    """Where TensorFlow is installed, TensorBoard writes through its native code unless it finds this module."""
    compat.notf = sys.modules["tensorboard.compat.notf"] = ModuleType("tensorboard.compat.notf")


def _redirected(layer: Layer, call: Call, original: Callable[..., Any]) -> Callable[..., Any]:
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_redirected", False):  # one of these calls may hand its path on to another
            return original(*args, **kwargs)
        if kwargs.get("filesystem") is not None and getattr(kwargs["filesystem"], "type_name", "") != "local":
            return original(*args, **kwargs)  # pyarrow does not open this path on the disk
        flags = call.flags if isinstance(call.flags, int) else call.flags(*args[call.position + 1 :], **kwargs)
        if len(args) > call.position:
            args = (*args[: call.position], place_for(layer, args[call.position], flags), *args[call.position + 1 :])
        else:
            for key in [key for key in _KEYWORDS if key in kwargs][:1]:
                kwargs[key] = place_for(layer, kwargs[key], flags)
        _thread.is_redirected = True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_redirected = False

    return redirected


def place_for(layer: Layer, path: Any, flags: int) -> Any:
    """What to open instead. An error is left for the library to raise, or to pass over, in its own way."""
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path) or "://" in os.fsdecode(path):
        return path
    try:
        if flags == FILL:
            place = layer.for_filling(path)
        elif flags != READ:
            place = layer.for_writing(path, flags)
        else:
            entry = layer.find(path)
            if not entry.mode and entry.source == entry.path:
                return path  # perhaps no path at all, but the name of a library or a pattern
            place = (entry.source_folder or entry.upper) if entry.is_folder else entry.holder
            if _is_same_file(path, place):
                return path
    except TooLargeError as error:
        error.filename = os.fspath(path)
        raise
    except OSError:
        place = NOWHERE + os.fsdecode(path)
    return os.fsencode(place) if isinstance(path, bytes) else place


def _is_same_file(path: Any, place: str) -> bool:
    try:
        return os.path.samestat(real.stat(path), real.stat(place))
    except OSError:
        return False
