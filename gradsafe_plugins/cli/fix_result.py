"""Tells the user what `gradsafe fix` found and proved, and writes the edit if asked to."""

from __future__ import annotations

import os
import sys

from gradsafe_plugins.fix.diff import diff_root, unified_diff
from gradsafe_plugins.fix.search import Result
from gradsafe_plugins.fix.store import WriteError, is_installed, write_all
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.phrases import counted, printable, printable_lines
from gradsafe_plugins.report.text import render_finding

_OUTPUT_LINES = 20


def present(result: Result, write: bool) -> int:
    for finding in result.findings:
        show(f"\n{render_finding(finding)}")
    if result.output.strip():
        show("\nThe program's last output:")
        show("\n".join(f"  | {line}" for line in printable_lines(result.output.strip())[-_OUTPUT_LINES:]))
    show("")
    for spot in result.blind_spots:
        show(f"blind spot: {printable(spot)}")
    iterations = counted(result.iterations, "iteration")
    if result.refusal:
        say(f"nothing was changed: {result.refusal}")
        return 1
    if not result.files:
        later = "; the run was stopped there, and a fault that starts later needs a larger --check-iters"
        say(f"nothing to fix in {iterations}{'' if result.has_ended else later}")
        return 0

    root = diff_root(result.files)
    _print_diff(unified_diff(result.files, root))
    say(f"proven over {iterations} of this configuration: no finding, and the corrected run's losses and gradients")
    if not write:
        place = "" if root == os.path.realpath(os.getcwd()) else f" in {root}"
        installed = any(map(is_installed, result.files))
        hint = "; it touches an installed package, which --write leaves alone" if installed else ", or add --write"
        say(f"apply the diff with `git apply`{place}{hint}")
        return 0
    try:
        write_all(result.files)
    except WriteError as error:
        say(f"nothing was written: {error}")
        return 1
    say(f"wrote {', '.join(os.path.relpath(path) for path in result.files)}")
    return 0


def _print_diff(diff: bytes) -> None:
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        text = diff.decode(errors="backslashreplace").replace("\r\n", "\n")
        show("\n".join(printable(line.expandtabs(4)) for line in text.split("\n")), sys.stdout)
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()


def say(text: str) -> None:
    show(f"gradsafe: {printable(text)}")
