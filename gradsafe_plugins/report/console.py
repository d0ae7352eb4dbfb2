"""Prints the text form of a report: in colour on a terminal, plainly anywhere else."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, TextIO

from gradsafe_plugins.report.progress_bars import bars_aside, fresh_line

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
    """Print `text`, to standard error unless told otherwise. It is never read as markup."""
    stream = stream or sys.stderr
    if stream is None:  # as under pythonw
        return
    # Programs replace sys.stderr with loggers that have little more than write().
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    stream.write((_coloured(text) if _takes_colour(stream) else text) + "\n")
    if hasattr(stream, "flush"):
        stream.flush()


def show_if_possible(text: str) -> None:
    """As `show`, for a running program: a standard error that has closed is no reason to end its training."""
    stream: Any = sys.stderr
    if stream is None:  # as under pythonw
        return
    with contextlib.suppress(OSError, ValueError), bars_aside():
        if sys.stderr is not sys.__stderr__:
            _show_on_fresh_line(text, stream)
            return
        # Text left in Python's own buffer would fail again at exit, and change the exit status.
        stream.flush()
        with open(stream.fileno(), "w", encoding=stream.encoding, closefd=False) as ours:
            _show_on_fresh_line(text, ours)


def _show_on_fresh_line(text: str, stream: TextIO) -> None:
    if start := fresh_line(stream, text):
        stream.write(start)
    show(text, stream)


def _takes_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return hasattr(stream, "isatty") and stream.isatty()


def _coloured(text: str) -> str:
    import random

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
