"""This module finds the notebook cell and line that the user sees, for the places that findings name.

IPython runs each cell under the name of a file that does not exist.
"""

from __future__ import annotations

import difflib
import functools
import linecache
import re
import sys
from typing import Any

_TRACEBACK_PLACE = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


def running_shell() -> Any:
    """Return IPython's shell if one is running, without importing IPython."""
    module = sys.modules.get("IPython.core.getipython")
    return None if module is None else module.get_ipython()


def cell_and_line(file: str, line: int) -> tuple[int, int] | None:
    """Return the number in the cell's prompt and the line as it was typed, or None for a file that is no cell."""
    shell = running_shell()
    number = None if shell is None else _prompt_number(shell, file)
    if number is None:
        return None
    ran, history = tuple(linecache.getlines(file)), shell.history_manager.input_hist_raw
    # What a magic such as %%capture runs inside a cell is given the next cell's number.
    typed = {at: _typed_lines(ran, history[at]) for at in (number, number - 1) if 0 < at < len(history)}
    for at, lines in typed.items():
        if line in lines:
            return at, lines[line]
    return number, line


def with_cells_named(traceback: str | None) -> str | None:
    """Rewrite a traceback to name cells, and drop IPython's own frames before the first cell."""
    if traceback is None or running_shell() is None:
        return traceback

    def named(place: re.Match[str]) -> str:
        found = cell_and_line(place[1], int(place[2]))
        return f"  Cell In[{found[0]}], line {found[1]}" if found else place[0]

    traceback = _TRACEBACK_PLACE.sub(named, traceback)
    return traceback[max(traceback.find("  Cell In["), 0) :]


def cell_run() -> int | None:
    """Return a number that differs for each run of a cell, or None outside IPython."""
    shell = running_shell()
    return None if shell is None else int(shell.execution_count)


def is_ipythons(name: str, value: object) -> bool:
    """Return whether IPython made this variable, as it does `_` and `Out` for what a cell has shown."""
    shell = running_shell()
    return shell is not None and name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value


def _prompt_number(shell: Any, file: str) -> int | None:
    label = shell.compile.format_code_name(file) if hasattr(shell.compile, "format_code_name") else None
    found = re.match(r"(?:In ?\[|<ipython-input-)(\d+)", label[1] if label else file)  # IPython 7 has only the name
    return int(found[1]) if found else None


@functools.lru_cache(maxsize=64)
def _typed_lines(ran: tuple[str, ...], typed: str) -> dict[int, int]:
    """Map the lines that ran to the typed ones. IPython drops leading blank lines, and joins continued commands."""
    left, right = ([line.strip() for line in lines] for lines in (ran, typed.splitlines()))
    blocks = difflib.SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    return {start + step: typed_start + step for start, typed_start, size in blocks for step in range(1, size + 1)}
