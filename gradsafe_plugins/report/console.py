"""This module prints gradsafe's messages, in colour on a terminal and plainly anywhere else.

A message gets a line of its own while the program draws a progress bar, and the bar goes on below it.
"""

from __future__ import annotations

import logging
import os
import random
import stat
import sys
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, ContextManager, TextIO

_STYLES = (
    (r"^(?:error|warning)\[[\w-]+\]:.*", "bold"),
    (r"^error\[[\w-]+\]", "bold red"),
    (r"^warning\[[\w-]+\]|^blind spot:", "bold yellow"),
    (r"^  saved\b|<- saved\b", "bold blue"),
    (r"^  (?:overwritten|leaked|cleared|step|backward|at) |<- (?:overwritten|at fault)\b|^  stopped:", "bold red"),
    (r"^  needed\b|<- needed\b", "bold magenta"),
    (r"^ +\| +\^+$", "bold red"),
    (r"^ +\d* [|=]", "not bold blue"),
    (r"^  repaired:", "bold green"),
    (r"^  help:", "bold cyan"),
    (r"^gradsafe(?: \(rank \d+\))?:|^ +this iteration|corrected order$", "bold"),
)


def show(text: str, stream: TextIO | None = None) -> None:
    """Print the text, to standard error unless told otherwise. The text is never read as markup."""
    stream = stream or sys.stderr
    if stream is None:  # as under pythonw
        return
    # Programs replace sys.stderr with loggers that have little more than write().
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    takes_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and _is_terminal(stream)
    stream.write((_coloured(text) if takes_colour else text) + "\n")
    if hasattr(stream, "flush"):
        stream.flush()


def show_if_possible(text: str) -> None:
    """Print the text on a line of its own, from a running program whose training must outlive a closed stream."""
    stream: Any = sys.stderr
    if stream is None:  # as under pythonw
        return
    with suppress(OSError, ValueError), _without_bars(), ExitStack() as files:
        if sys.stderr is sys.__stderr__:
            # Text left in Python's own buffer would fail again at exit, and change the exit status.
            stream.flush()
            stream = files.enter_context(open(stream.fileno(), "w", encoding=stream.encoding, closefd=False))
        if start := _line_break(stream, text):
            stream.write(start)
        show(text, stream)


def log_clear_of_bars(logger: logging.Logger, level: int, text: str) -> None:
    """Log the text on a line of its own. The line break is not logged, since other handlers may write to a file."""
    with _without_bars(), ExitStack() as afterwards:
        for handler in _console_handlers(logger, level):
            stream = handler.stream
            # A handler that was made before rich's progress bar bypasses rich's proxy, and would write over the bar.
            for proxy in (sys.stderr, sys.stdout):
                if getattr(proxy, "rich_proxied_file", None) is stream and _is_terminal(stream):
                    afterwards.callback(handler.setStream, handler.setStream(proxy))
            with suppress(OSError, ValueError):
                handler.stream.write(_line_break(handler.stream, text))
        logger.log(level, "%s", text)


def is_debugging() -> bool:
    return os.environ.get("GRADSAFE_DEBUG") == "1"


def debug(message: str, *values: object) -> None:
    """Say on standard error why gradsafe copied, repaired or stopped, if `GRADSAFE_DEBUG=1` asks for that."""
    if is_debugging():
        print("gradsafe debug:", message % values, file=sys.stderr, flush=True)


def _coloured(text: str) -> str:
    # rich draws from the global generator, and the program's random numbers must not depend on our output.
    random_state = random.getstate()
    try:
        from rich.console import Console
        from rich.text import Text

        styled = Text(text)
        for pattern, style in _STYLES:
            styled.highlight_regex(f"(?m){pattern}", style)
        console = Console(force_terminal=True, force_jupyter=False, color_system="standard")
        with console.capture() as captured:
            console.print(styled, end="", soft_wrap=True)
        return captured.get()
    finally:
        random.setstate(random_state)


def _without_bars() -> ContextManager[object]:
    """Return a block that wipes tqdm's bars from the terminal, and draws them again afterwards."""
    terminals = [stream for stream in (sys.stderr, sys.stdout) if _is_terminal(stream)]
    # Call tqdm only if it has a bar. Otherwise it would create its lock, which sets multiprocessing's start method.
    tqdm = _tqdm_with_bars()
    return tqdm.external_write_mode(file=terminals[0]) if terminals and tqdm else nullcontext()


def _line_break(stream: Any, text: str) -> str:
    """Return what to write to the stream so that the text starts on an empty line."""
    if hasattr(stream, "rich_proxied_file"):  # rich prints it above its bars
        return ""
    is_finding = "\n" in text and not text.startswith("gradsafe: failed")  # gate.py's text follows the summary
    may_follow_a_bar = is_finding or _tqdm_with_bars()
    if type(stream).__module__.startswith("ipykernel."):  # its descriptor is that of the server's log
        return "\n" if may_follow_a_bar else ""
    with suppress(AttributeError, OSError, ValueError):
        descriptor = stream.fileno()
        if _is_terminal(stream):
            # A terminal wraps only past its last column. So a full width of spaces moves on from a line that
            # has text before the cursor, and stays on the line if the cursor is at its start.
            width = os.get_terminal_size(descriptor).columns
            return " " * width + "\r" if width else "\n"
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            if not status.st_size:
                return ""
            with open(f"/dev/fd/{descriptor}", "rb") as file:  # `descriptor` itself is open only for writing
                return "" if os.pread(file.fileno(), 1, status.st_size - 1) == b"\n" else "\n"
    # A pipe cannot be read back, so guess, at the risk of a needless empty line.
    with suppress(AttributeError, OSError, ValueError):
        if os.path.sameopenfile(stream.fileno(), sys.stdout.fileno()):  # as in `2>&1 | tee log`
            return "\n"
    return "\n" if may_follow_a_bar else ""


def _console_handlers(logger: logging.Logger, level: int) -> list[logging.StreamHandler[Any]]:
    """Return one handler for each standard stream that a message of this level will reach."""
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


def _tqdm_with_bars() -> Any:
    """Return the class `tqdm` if one of its bars is open, and otherwise None."""
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return tqdm if getattr(tqdm, "_instances", None) else None


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # the program's own logger, or a closed file
        return False
