"""Tells the user what `gradsafe fix` found and proved, and writes the edit if asked to."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import replace

from gradsafe_plugins.fix.diff import diff_root, unified_diff
from gradsafe_plugins.fix.search import Cost, Result
from gradsafe_plugins.fix.stock import Deviation
from gradsafe_plugins.fix.store import WriteError, is_installed, write_all
from gradsafe_plugins.fix.twins import Twins
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.phrases import counted, printable, printable_lines, short_path, size
from gradsafe_plugins.report.text import render_finding

_OUTPUT_LINES = 20
_TWINS_SHOWN = 5


def present(result: Result, write: bool) -> int:
    for finding in result.findings:
        if finding in result.disproved:
            finding = replace(finding, advice="", corrected=[])
        # A proven edit takes the place of general advice.
        show(f"\n{render_finding(replace(finding, advice='') if result.files else finding)}")
    if result.output.strip():
        show("\nThe program's last output:")
        show("\n".join(f"  | {line}" for line in printable_lines(result.output.strip())[-_OUTPUT_LINES:]))
    show("")
    for spot in result.blind_spots:
        show(f"blind spot: {printable(spot)}")
    for deviation in result.deviations:
        say(_deviation(deviation))
    iterations = counted(result.iterations, "iteration")
    if result.refusal:
        say(f"no diff: {result.refusal}")
        return 1
    if not result.files:
        later = "; the run was stopped there, and a fault that starts later needs a larger --check-iters"
        say(f"nothing to fix in {iterations}{'' if result.has_ended else later}")
        return 0

    root = diff_root(result.files)
    _print_diff(unified_diff(result.files, root))
    say(f"proven over {iterations} of this configuration: no finding, and the corrected run's losses and gradients")
    say(_cost(result.cost))
    for twins in result.twins:
        say(_twins(twins))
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


def _deviation(deviation: Deviation) -> str:
    gradient = (
        f"stock PyTorch's gradient for {deviation.optimizer}" if deviation.optimizer else "stock PyTorch's gradient"
    )
    updates = counted(deviation.updates, "update" if deviation.optimizer else "backward")
    first, largest = deviation.first, deviation.largest
    if first is None or largest is None:
        return f"{gradient} was exact in {updates}: the fault made no difference there"
    worst = f"up to {_share(largest.share)} off in {updates}"
    if deviation.is_inherited:
        return f"{gradient} was exact until another optimizer's wrong update had changed the weights, then {worst}"
    return f"{gradient} was {_share(first.share)} off the exact one in iteration {first.iteration}, and {worst}"


def _share(share: float) -> str:
    if not math.isfinite(share):
        return "infinitely far"
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _cost(cost: Cost) -> str:
    before, after, copy = cost
    if after == before:
        saved = f"saved activations stay at {size(before)}"
    else:
        change = f" ({after / before - 1:+.1%})" if before else ""
        saved = f"saved activations go from {size(before)} to {size(after)}{change}"
    return f"cost: {saved}" + (f"; the largest tensor that the edit makes has {size(copy)}" if copy else "")


def _twins(twins: Twins) -> str:
    places = [f"{short_path(file)}:{line}" for file, line in twins.places[:_TWINS_SHOWN]]
    more = f" and {len(twins.places) - len(places):,} more" if len(twins.places) > len(places) else ""
    return f"`{twins.text}` also stands where this run did not execute it: {', '.join(places)}{more}"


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
