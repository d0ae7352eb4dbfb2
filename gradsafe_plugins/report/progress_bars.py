"""Gives a message a line of its own while the program draws a progress bar, and lets the bar go on below it."""

from __future__ import annotations

import contextlib
import logging
import os
import stat
import sys
from typing import Any, Iterator


@contextlib.contextmanager
def bars_aside() -> Iterator[None]:
    """tqdm's bars on a terminal are wiped, and drawn again afterwards."""
    terminals = [stream for stream in (sys.stderr, sys.stdout) if _is_terminal(stream)]
    # Without a bar, tqdm would make its lock, which fixes multiprocessing's start method.
    if terminals and _has_tqdm_bar():
        with sys.modules["tqdm.std"].tqdm.external_write_mode(file=terminals[0]):
            yield
    else:
        yield


def fresh_line(stream: Any, text: str) -> str:
    """What to write to `stream` so that `text` starts on an empty line."""
    if hasattr(stream, "rich_proxied_file"):  # rich prints it above its bars
        return ""
    is_finding = "\n" in text and not text.startswith("gradsafe: failed")  # the gate's lines follow the summary
    may_follow_a_bar = is_finding or _has_tqdm_bar()
    if type(stream).__module__.startswith("ipykernel."):  # its descriptor is that of the server's log
        return "\n" if may_follow_a_bar else ""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        descriptor = stream.fileno()
        if _is_terminal(stream):
            # A terminal wraps only past its last column. So this many spaces leave a line that has been
            # begun, and merely wipe one whose cursor is at its start.
            width = os.get_terminal_size(descriptor).columns
            return " " * width + "\r" if width else "\n"
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return "" if _ends_a_line(descriptor) else "\n"
    # A pipe cannot be read back, so a line may be left empty for nothing.
    return "\n" if may_follow_a_bar or _also_takes_prints(stream) else ""


def log_clear_of_bars(logger: logging.Logger, level: int, text: str) -> None:
    """As `logger.log`. The record itself holds only `text`, since other handlers may write it to a file."""
    with bars_aside(), contextlib.ExitStack() as afterwards:
        for handler in _console_handlers(logger, level):
            stream = handler.stream
            # The handler is older than rich's bar, and would write past it.
            for proxy in (sys.stderr, sys.stdout):
                if getattr(proxy, "rich_proxied_file", None) is stream and _is_terminal(stream):
                    afterwards.callback(handler.setStream, handler.setStream(proxy))
            with contextlib.suppress(OSError, ValueError):
                handler.stream.write(fresh_line(handler.stream, text))
        logger.log(level, "%s", text)


def _console_handlers(logger: logging.Logger, level: int) -> list[logging.StreamHandler[Any]]:
    """One for each standard stream that the record will reach."""
    standard = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    found: dict[int, logging.StreamHandler[Any]] = {}
    current = logger if logger.isEnabledFor(level) else None
    while current is not None:
        for handler in current.handlers:
            stream = vars(handler).get("stream")
            is_standard = stream is not None and any(stream is other for other in standard)
            if isinstance(handler, logging.StreamHandler) and is_standard and level >= handler.level:
                found.setdefault(id(stream), handler)
        current = current.parent if current.propagate else None
    return list(found.values())


def _has_tqdm_bar() -> bool:
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bool(getattr(tqdm, "_instances", None))


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # the program's own logger, or a closed file
        return False


def _ends_a_line(descriptor: int) -> bool:
    size = os.fstat(descriptor).st_size
    if not size:
        return True
    readable = os.open(f"/dev/fd/{descriptor}", os.O_RDONLY)  # the program's own is open only for writing
    try:
        return os.pread(readable, 1, size - 1) == b"\n"
    finally:
        os.close(readable)


def _also_takes_prints(stream: Any) -> bool:
    """As in `2>&1 | tee log`."""
    try:
        return os.path.sameopenfile(stream.fileno(), sys.stdout.fileno())
    except (AttributeError, OSError, ValueError):
        return False
