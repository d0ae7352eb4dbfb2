"""Makes this process read edited sources in place of the files on disk."""

from __future__ import annotations

import builtins
import io
import linecache
import os
import tokenize
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import IO, Any, Callable, Mapping


def install_overlay(files: Mapping[str, bytes], real_path: Callable[[Any], str]) -> None:
    """`files` maps real paths to contents. There is no way back: a trial's process ends with it."""
    if not files:
        return
    for path in files:
        if not os.path.exists(path):  # a new module must be found; the working folder is a throwaway one
            new = Path(os.path.relpath(path, real_path(".")))
            new.parent.mkdir(parents=True, exist_ok=True)
            new.touch()
    get_data, get_code, real_open = SourceFileLoader.get_data, SourceFileLoader.get_code, builtins.open

    def contents(path: object) -> bytes | None:
        return files.get(real_path(path)) if isinstance(path, (str, os.PathLike)) else None

    def overlaid_data(loader: SourceFileLoader, path: str) -> bytes:
        data = contents(path)
        return get_data(loader, path) if data is None else data

    def overlaid_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        data = contents(path)
        # The cached bytecode is that of the file on disk.
        return get_code(loader, name) if data is None else compile(data, path, "exec", dont_inherit=True)

    def overlaid_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        data = contents(file) if mode in ("r", "rt", "rb") else None
        if data is None:
            stream: IO[Any] = real_open(file, mode, *args, **kwargs)
            return stream
        copy = io.BytesIO(data)
        copy.name = os.fspath(file)
        if mode == "rb":
            return copy
        options = {**dict(zip(("buffering", "encoding", "errors", "newline"), args)), **kwargs}
        return io.TextIOWrapper(copy, options.get("encoding"), options.get("errors"), options.get("newline"))

    SourceFileLoader.get_data = overlaid_data  # type: ignore[assignment]
    SourceFileLoader.get_code = overlaid_code  # type: ignore[assignment]
    # TorchScript and the findings read source through tokenize; runpy and config loaders open the file themselves.
    builtins.open = io.open = vars(tokenize)["_builtin_open"] = overlaid_open  # type: ignore[assignment]
    io.open_code = lambda path: overlaid_open(path, "rb")
    linecache.clearcache()
