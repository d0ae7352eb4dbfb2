"""This package is the `gradsafe` command.

Each subcommand is a module with `add_arguments(parser)` and `main(options)`, and its docstring is its help.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from typing import Sequence

import gradsafe_plugins
from gradsafe_plugins.cli.options import UsageError
from gradsafe_plugins.integrations.unedited.process import CheckedProcess

COMMANDS = ("run", "exec", "fix", "report", "explain", "doctor")
_PURPOSE = "Find the line that overwrote a tensor saved for backward, and keep training with exact gradients."


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Loading only the chosen command keeps the others' libraries out of the user's process.
    parser = _build_parser(words[:1] if words and words[0] in COMMANDS else COMMANDS)
    options = parser.parse_args(words)
    if CheckedProcess.current is not None and options.command not in ("run", "exec"):
        CheckedProcess.current.leave()  # `fix` and `doctor` need plain PyTorch, without an outer job's checker
    try:
        return int(options.main(options))
    except UsageError as error:
        print(f"gradsafe {options.command}: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The next command, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _build_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    # With abbreviations, argparse would reject a script's own option as an ambiguous prefix of gradsafe's.
    parser = argparse.ArgumentParser(prog="gradsafe", description=_PURPOSE, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gradsafe {gradsafe_plugins.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in commands:
        command = importlib.import_module(f"{__name__}.{name}")
        description = (command.__doc__ or "").strip()
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main)
    return parser
