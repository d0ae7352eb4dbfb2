"""Sends Python's own file functions through the layer. pathlib, shutil, imports and the rest are built on these."""

from __future__ import annotations

import functools
import os
import tempfile
from typing import Any, Callable

from gradsafe_plugins.fix.scratch import listing, real
from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.stand_ins import StandIn, rebind, rebind_in_objects

_READERS = ("stat", "lstat", "access", "readlink", "statvfs", "pathconf", "getxattr", "listxattr")
_SETTERS = ("chmod", "chown", "utime", "chflags", "setxattr", "removexattr", "lchmod", "lchown", "lchflags")
_OF_THE_LINK = ("lstat", "readlink", "lchmod", "lchown", "lchflags")

Function = Callable[..., Any]


def install(layer: Layer) -> None:
    calls: dict[str, Function] = {
        **{name: getattr(layer, name) for name in ("open", "truncate", "mkdir", "rmdir", "unlink")},
        "remove": layer.unlink,
        "listdir": functools.partial(listing.listdir, layer),
        "scandir": functools.partial(listing.scandir, layer),
        "getcwd": lambda: layer.as_shown(real.getcwd()),
        "getcwdb": lambda: os.fsencode(layer.as_shown(real.getcwd())),
        "chdir": lambda path: real.chdir(layer.for_entering(path)),
        "fchdir": lambda fd: os.chdir(fd if isinstance(fd, int) else fd.fileno()),
        "fchmod": lambda fd, mode: os.chmod(fd, mode),
        "fchown": lambda fd, uid, gid: os.chown(fd, uid, gid),
    }
    for names, wrap in (_READERS, _reader), (_SETTERS, _setter), (("mkfifo", "mknod"), _maker):
        calls.update({name: wrap(layer, getattr(os, name)) for name in names if hasattr(os, name)})
    calls = {name: _naming(call, "path") for name, call in calls.items()}
    calls.update({name: _naming(getattr(layer, name), "src", "dst") for name in ("rename", "link", "symlink")})
    calls["replace"] = calls["rename"]

    stand_ins = {getattr(os, name): StandIn(getattr(os, name), call) for name, call in calls.items()}
    for able in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids:
        able.update([stand_ins[original] for original in able if original in stand_ins])
    stand_ins[real.open_stream] = StandIn(real.open_stream, _open)
    rebind([*stand_ins.items(), (real.FileIO, FileIO)])
    rebind_in_objects(stand_ins.items())
    _move_temporary_files(layer)


def _naming(call: Function, *parameters: str) -> Function:
    """Errors name the paths that the program gave."""

    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            given = [*args, *(kwargs[name] for name in parameters if name in kwargs)][: len(parameters)]
            for attribute, path in zip(("filename", "filename2"), given):
                setattr(error, attribute, os.fspath(path) if isinstance(path, os.PathLike) else path)
            raise

    return named


def _follows(original: Function, options: dict[str, Any]) -> bool:
    return bool(options.get("follow_symlinks", original.__name__ not in _OF_THE_LINK))


def _reader(layer: Layer, original: Function) -> Function:
    def read(path: Any = ".", *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
        if path is None or isinstance(path, int):
            return original(path, *args, **options)
        try:
            place = layer.for_reading(path, dir_fd, _follows(original, options))
        except OSError:
            if original is real.access:
                return False
            raise
        return original(os.fsencode(place) if isinstance(os.fspath(path), bytes) else place, *args, **options)

    return read


def _setter(layer: Layer, original: Function) -> Function:
    def change(path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        layer.set_attribute(lambda place: original(place, *args, **options), path, dir_fd, _follows(original, options))

    return change


def _maker(layer: Layer, original: Function) -> Function:
    def make(path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        layer.create(lambda place: original(place, *args, **options), path, dir_fd)

    return make


def _through_opener(start: Function, file: Any, opener: Function | None) -> Any:
    """`start` is given a harmless name, so that the backstop does not take this for a write to the disk."""
    path = os.fspath(file)
    try:
        return start(os.devnull, lambda _, flags: opener(path, flags) if opener else os.open(path, flags, 0o666))
    except OSError as error:
        if error.filename in (os.devnull, path):
            error.filename = file
        raise


def _open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Function | None = None,
) -> Any:
    def start(name: Any, opener: Any) -> Any:
        return real.open_stream(name, mode, buffering, encoding, errors, newline, closefd, opener)

    if not isinstance(file, (str, bytes, os.PathLike)):
        return start(file, opener)
    stream = _through_opener(start, os.fspath(file), opener)
    buffer = getattr(stream, "buffer", stream)
    getattr(buffer, "raw", buffer).name = os.fspath(file)
    return stream


class _PassingForItsBase(type):
    """The files that `open` returns stay instances of `io.FileIO`."""

    def __instancecheck__(cls, value: object) -> bool:
        return cls.__subclasscheck__(type(value))

    def __subclasscheck__(cls, other: type) -> bool:
        return type.__subclasscheck__(real.FileIO if cls is FileIO else cls, other)


class FileIO(real.FileIO, metaclass=_PassingForItsBase):  # type: ignore[metaclass]
    """`io.FileIO` under the layer."""

    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Function | None = None) -> None:
        def start(name: Any, opener: Any) -> None:
            real.FileIO.__init__(self, name, mode, closefd, opener)

        if isinstance(file, (str, bytes, os.PathLike)):
            _through_opener(start, file, opener)
            self.name = file
        else:
            start(file, opener)


def _move_temporary_files(layer: Layer) -> None:
    """To a real folder, since they are often sockets or meant for other programs. `gettempdir()` stays as it is."""
    choose = tempfile._sanitize_params  # type: ignore[attr-defined]

    def choose_ours(prefix: Any, suffix: Any, dir: Any) -> Any:
        prefix, suffix, folder, kind = choose(prefix, suffix, dir)
        if os.fsdecode(folder) == tempfile.gettempdir():
            folder = os.fsencode(layer.temporary) if kind is bytes else layer.temporary
        return prefix, suffix, folder, kind

    tempfile._sanitize_params = choose_ours  # type: ignore[attr-defined]
