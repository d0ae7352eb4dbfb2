"""The options on the first line of a `%%gradsafe` cell: those of `gradsafe run`."""

from __future__ import annotations

import argparse
import os
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

from gradsafe_plugins.cli.options import add_settings


class _Parser(argparse.ArgumentParser):
    """Never ends the process."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%gradsafe: {message}. `%%gradsafe?` lists the options")


def _parser() -> _Parser:
    parser = _Parser(prog="%%gradsafe", usage="%(prog)s [options]", add_help=False, allow_abbrev=False)
    add_settings(parser)
    return parser


def options_help() -> str:
    return _parser().format_help()


def options_in(line: str) -> dict[str, Any]:
    """Raises IPython's UsageError, which is shown without a traceback."""
    parser, words = _parser(), shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape = True, ""  # a backslash is part of a Windows path
    try:
        options = vars(parser.parse_args(list(words)))
    except ValueError as error:
        parser.error(str(error).lower())
    if (options.get("report_path") or "").lower().endswith((".py", ".ipynb")):
        parser.error(f"--report {options['report_path']} would overwrite a program; name a .json file")
    for name in ("report_path", "baseline"):
        if options.get(name):
            options[name] = os.path.expanduser(options[name])  # as a shell would have
    return options
