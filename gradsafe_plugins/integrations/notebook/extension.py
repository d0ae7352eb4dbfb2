"""This module adds the magic `%%gradsafe` to an IPython shell.

IPython hands a cell magic its cell as text, and a magic that runs that itself loses top-level await, the line numbers
and the cell's result. So the first line is rewritten to start a checker, IPython runs the rest as it would any cell,
and the checker is stopped when IPython says that the cell is over.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import textwrap
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError

from gradsafe_plugins.job.config import add_settings

if TYPE_CHECKING:
    from gradsafe_plugins.integrations.notebook.checked_cell import CheckedCell

_NAME = "gradsafe"
_FIRST_LINE = re.compile(rf"%%{_NAME}(?:\s+(.*?))?\s*")
_HELP = """Check this cell's training with gradsafe. Afterwards `gradsafe_report` holds the report.

`%gradsafe` does the same from its line to the end of the cell.
"""


class Extension:
    """An Extension provides `%%gradsafe` in one shell, and tracks the cells that are being checked."""

    # IPython's terminal skips such a transformer when it only tests whether the typed input is complete.
    has_side_effects = True

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cells: list[CheckedCell] = []  # several, where a cell runs another notebook
        self._events = {"post_execute": self._after_execution, "post_run_cell": self._after_cell}

    @classmethod
    def unload_from(cls, shell: Any) -> None:
        for transformer in list(shell.input_transformers_cleanup):
            if isinstance(transformer, cls):
                transformer.unload()

    def load(self) -> None:
        def magic(line: str, cell: str | None = None) -> None:
            self._start(line) if cell is None else self._run(line, cell)

        magic.__doc__ = f"{_HELP}\n{_Parser().format_help()}"
        self._shell.register_magic_function(magic, "line_cell", _NAME)
        self._shell.input_transformers_cleanup.append(self)
        for event, callback in self._events.items():
            self._shell.events.register(event, callback)

    def unload(self) -> None:
        for kind in ("line", "cell"):
            self._shell.magics_manager.magics[kind].pop(_NAME, None)
        self._shell.input_transformers_cleanup.remove(self)
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        while self._cells:
            self._cells.pop().finish(None)

    def __call__(self, lines: list[str]) -> list[str]:
        """Rewrite the lines of a cell that is about to run."""
        first = _FIRST_LINE.fullmatch(lines[0]) if lines else None
        if first is None:
            return lines
        body = textwrap.dedent("".join(lines[1:]))
        if body.lstrip().startswith("%%"):  # IPython looks for a cell magic only in the first line
            body = self._shell.input_transformer_manager.transform_cell(body)
        return [f"get_ipython().run_line_magic({_NAME!r}, {first[1] or ''!r})\n", *body.splitlines(keepends=True)]

    def _start(self, line: str) -> None:
        options = _Parser().options_in(line)
        from gradsafe_plugins.integrations.notebook.checked_cell import CheckedCell  # loads torch

        try:
            cell = CheckedCell(self._shell, options)
            self._cells.append(cell)  # before `start`, so that an interrupt cannot leave its checker running
            cell.start()
        except ValueError as error:
            raise UsageError(f"%%gradsafe: {error}") from None

    def _run(self, line: str, cell: str) -> None:
        """Run the cell for `run_cell_magic`, which a notebook that was exported as a script calls."""
        if not self._shell.run_cell(f"%%{_NAME} {line}\n{cell}").success:
            raise UsageError("%%gradsafe: the cell failed")

    def _after_execution(self) -> None:
        """Finish a cell, even a silent one. Widget messages fire this event too, so the result must be the cell's."""
        result = self._shell.last_execution_result
        while self._cells and self._cells[-1].result is result:
            self._cells.pop().finish(result)

    def _after_cell(self, result: Any) -> None:
        """Finish a cell that was interrupted in an `await`, for which IPython makes a new result object."""
        while self._cells and self._cells[-1].is_ended_by(result):
            self._cells.pop().finish(result)


class _Parser(argparse.ArgumentParser):
    """This reads the flags of `gradsafe run`. A bad one is IPython's UsageError, which is shown without a traceback."""

    def __init__(self) -> None:
        super().__init__(prog="%%gradsafe", usage="%(prog)s [options]", add_help=False, allow_abbrev=False)
        add_settings(self)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%gradsafe: {message}. `%%gradsafe?` lists the options")

    def options_in(self, line: str) -> dict[str, Any]:
        words = shlex.shlex(line, posix=True)
        words.whitespace_split, words.escape = True, ""  # a backslash is part of a Windows path
        try:
            options = vars(self.parse_args(list(words)))
        except ValueError as error:
            self.error(str(error).lower())
        for name in ("report_path", "baseline"):
            if options.get(name):
                options[name] = os.path.expanduser(options[name])  # as a shell would have
        return options
