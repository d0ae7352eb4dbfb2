"""The `(script.py | -m module) [args]` part of a command line."""

from __future__ import annotations

import argparse

from gradsafe_plugins.cli import UsageError
from gradsafe_plugins.launch import Program

_USAGE = "[options] (script.py | -m module) [args]"


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {_USAGE}"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script [args]",
        help="a script, folder, zip file or module; everything after it is passed on to it",
    )


def program_from(options: argparse.Namespace) -> Program:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError(f"name what to run: gradsafe {options.command} {_USAGE}")
    program = Program(words[0], tuple(words[1:]), options.is_module)
    try:
        program.check()
    except ValueError as error:
        raise UsageError(str(error)) from None
    return program
