"""Run any command, with every Python process in it checked.

The command's exit status and the signals sent to gradsafe are passed on.
If gradsafe stopped a process, the status is 1 even where the error was caught.
gradsafe's options go before the command. Those that are not given are taken from [tool.gradsafe] in pyproject.toml.

  gradsafe exec torchrun --nproc-per-node 8 train.py
  gradsafe exec --report report.json accelerate launch train.py
  gradsafe exec bash tools/dist_train.sh config.py 8
"""

from __future__ import annotations

import argparse
import os

from gradsafe_plugins.cli.options import UsageError, hint_at_late_options, job_for
from gradsafe_plugins.integrations.unedited.process import CheckedProcess
from gradsafe_plugins.job.command import exit_as, run_command
from gradsafe_plugins.job.config import add_settings
from gradsafe_plugins.job.process import ISOLATED, add_job_to, ignores_environment
from gradsafe_plugins.job.verdict import give_verdict, nested_command_fails

_USAGE = "[options] COMMAND [args]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {_USAGE}"
    add_settings(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND [args]", help="passed on as they are")


def main(options: argparse.Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError(f"name what to run: gradsafe exec {_USAGE}")
    job = job_for(options, [word for word in words if os.path.isfile(word)])
    hint_at_late_options(options, words)
    is_owner = job.owner == os.getpid()
    if CheckedProcess.current is not None:
        CheckedProcess.current.leave()  # otherwise the command would inherit the outer job's settings
    environment = dict(os.environ)
    add_job_to(environment, job.to_json())
    if ignores_environment(words):
        job.note_blind_spot(ISOLATED)
    try:
        status = run_command(words, environment, job.folder if is_owner else "")
    except OSError as error:
        if is_owner:
            job.close()
        hint = f"; for a script, write `gradsafe run {words[0]}`" if words[0].endswith(".py") else ""
        raise UsageError(f"cannot run {words[0]!r}: {error.strerror}{hint}") from None
    has_failed = give_verdict(job, None, status) if is_owner else nested_command_fails(job)
    return exit_as(status or int(has_failed))
