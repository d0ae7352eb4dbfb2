"""This module tells the user what `gradsafe fix` found, and writes an edit if asked to. cli/fix.py calls it."""

from __future__ import annotations

import difflib
import math
import os
import sys
import textwrap
from dataclasses import replace
from typing import Iterator

from gradsafe_plugins.fix.candidates import EDITABLE_RULES, name_of
from gradsafe_plugins.fix.comparison import Deviation
from gradsafe_plugins.fix.files import WriteError, diff_root, unified_diff, write_all
from gradsafe_plugins.fix.search import Fix, Result
from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.report.phrases import counted, printable, printable_lines, size
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.report.text import render_finding

_OUTPUT_LINES = 20
_REPAIRED_RUN = "edits are compared with the repaired run: your unedited program, with gradsafe correcting its backward"
_REPAIRED = "the repaired run's"
_ONLY_DIFFERS = (
    "your edit leaves no fault, but trains differently. That is expected if it runs a forward again after the step, as "
    "most GANs do. If it was meant to keep the same gradients, it is wrong"
)
_WITHOUT_CHECKPOINTS = (
    "gradsafe cannot correct what a checkpoint recomputes, so the repaired run is one with checkpoints switched off. "
    "An edit must give the same losses and gradients with checkpoints on, in plain PyTorch"
)


def present(result: Result, write: bool = False, pick: int | None = None) -> int:
    """Show a search's result, and return the exit status."""
    fix = result.safe if pick is None else result.choices.get(pick)
    remaining = fix.remaining if fix else result.reference.findings
    _show_findings(result, remaining)
    for deviation in result.deviations:
        say(_deviation(deviation, "plain PyTorch's gradient", "the fault made no difference there"))
    iterations = counted(result.reference.iterations, "iteration")
    if not result.reference.findings and not result.stop:
        later = "; the run was stopped there, and a fault that starts later needs a larger --check-iters"
        say(f"nothing to fix in {iterations}{'' if result.reference.first.has_ended else later}")
        return 0

    if fix:
        _print_diff(unified_diff(fix.files, diff_root(fix.files)))
        matched = f"matched the repaired run's losses and gradients for {iterations}"
        safe = f"this edit is safe: it changes only which memory backward reads. It {matched}"
        verdict = "trains differently from the repaired run" if fix.differs else matched
        say(f"alternative {pick} {verdict}. {_assumption(fix)}" if pick else safe)
        for distance in _distances(fix):
            say(f"difference: {distance}")
        say(f"memory: {_cost(fix, result)}")
    if not (fix and pick):
        _show_alternatives(result, iterations)
    if result.stop:
        say(f"{'the search ended early' if fix else 'no diff'}: {result.stop}")
    elif pick and not fix:
        say(f"no diff: --pick {pick} was given, but the runs found {counted(len(result.choices), 'alternative')}")
    if fix or not (result.stop or pick):
        for finding in remaining:
            say(f"{'not fixed' if fix else 'no diff'}: {_why_it_remains(finding, result)}")
    return int(fix is None or not _apply(fix, write) or bool(remaining))


def present_check(result: Result) -> int:
    """Show how the user's own edit compares with the repaired run, and return the exit status."""
    _show_findings(result, [])
    if result.stop:
        say(f"your edit was not checked: {result.stop}")
        return 1
    if result.edited.failure and not result.edited.report.findings:
        _show_output(result.edited.output)
    for deviation in result.deviations:
        say(_deviation(deviation, "with your edit, the gradient", "it equals the repaired run's", _REPAIRED))
    left = result.edited.report.findings
    for finding in left:
        say(f"with your edit, the program has {name_of(finding)}: {finding.message}")
    difference = result.difference or ("its gradients differ" if any(it.errors for it in result.deviations) else "")
    if difference:
        say(f"your edit does not match the repaired run: {difference}")
        if not (left or result.edited.failure):
            say(_ONLY_DIFFERS)
    else:
        iterations = counted(min(result.reference.iterations, result.edited.iterations), "iteration")
        say(f"your edit matches the repaired run for {iterations}; that says nothing of code that runs only later")
    return int(bool(difference) or any(finding.rule in EDITABLE_RULES for finding in left))


def _show_findings(result: Result, remaining: list[Finding]) -> None:
    for finding in result.reference.findings:  # an edit takes the place of general advice
        show(f"\n{render_finding(finding if finding in remaining else replace(finding, advice=''))}")
    _show_output(result.stop.output if result.stop else "")
    show("")
    for spot in result.reference.first.report.blind_spots:
        show(f"blind spot: {printable(spot)}")
    if result.reference.trial.expected:
        say(_REPAIRED_RUN)
        if not result.reference.trial.checkpoints:
            say(_WITHOUT_CHECKPOINTS)


def _show_output(output: str) -> None:
    if output.strip():
        show("\nThe program's last output:")
        show("\n".join(f"  | {line}" for line in printable_lines(output.strip())[-_OUTPUT_LINES:]))


def _show_alternatives(result: Result, iterations: str) -> None:
    for number, fix in result.choices.items():
        if number == len(result.alternatives) + 1:
            say("these alternatives leave no fault, but train differently from the repaired run; --pick N takes one:")
        elif number == 1:
            say(f"these alternatives matched for {iterations}, but each rests on an assumption; --pick N takes one:")
        show(printable(f"  {number}. {'; '.join(fix.titles)}"))
        for line in _changed_lines(fix):
            show(printable(f"       {line}"))
        show(printable(f"     {_assumption(fix)}"))
        for distance in _distances(fix) or ["none from the repaired run"]:
            show(printable(f"     Difference: {distance}."))
        show(f"     Memory: {_cost(fix, result)}.")


def _changed_lines(fix: Fix) -> Iterator[str]:
    """Yield the lines of a short diff, with no headers and as little indentation as keeps its shape."""
    for versions in fix.files.values():
        old, new = ([line.decode(errors="backslashreplace") for line in data.splitlines()] for data in versions)
        lines = list(difflib.unified_diff(old, new, n=1))[3:]
        texts = textwrap.dedent("\n".join("" if line[0] == "@" else line[1:].expandtabs(4) for line in lines))
        for line, text in zip(lines, texts.split("\n")):
            yield "  ..." if line[0] == "@" else f"{line[0]} {text}".rstrip()


def _distances(fix: Fix) -> list[str]:
    """Describe how the edit changes each optimizer's gradient, except where that only follows from changed weights."""
    changed = [it for it in fix.distances if it.errors and not it.is_inherited]
    found = [_deviation(it, "the gradient", "", _REPAIRED) for it in changed]
    if fix.distances and not found:
        return ["the gradients equal the repaired run's, but a loss or another value does not"]
    return found


def _assumption(fix: Fix) -> str:
    return f"It assumes that {', and that '.join(dict.fromkeys(fix.assumptions))}."


def _why_it_remains(finding: Finding, result: Result) -> str:
    if finding.rule not in EDITABLE_RULES or finding == result.reference.stopped:
        advice = f"Follow its advice, or pass --ignore {finding.rule}"
        return f"{name_of(finding)} depends on what you meant, so it gets no edit. {advice}"
    # An alternative that trains differently is recommended only if there is no other.
    fixes = enumerate(result.alternatives or result.differing, 1)
    numbers = [str(number) for number, fix in fixes if finding not in fix.remaining]
    hint = f"--pick {' or '.join(numbers)} fixes it" if numbers else "the list of runs above says what was tried"
    return f"no safe edit was found for {name_of(finding)}; {hint}"


def _apply(fix: Fix, write: bool) -> bool:
    """Write the files, or say how to. Return False if writing failed."""
    if not write:
        root = diff_root(fix.files)
        place = "" if root == os.path.realpath(os.getcwd()) else f" in {root}"
        installed = any(map(is_installed, fix.files))
        hint = "; it touches an installed package, which --write leaves alone" if installed else ", or add --write"
        say(f"apply the diff with `git apply`{place}{hint}")
        return True
    try:
        write_all(fix.files)
    except WriteError as error:
        say(f"nothing was written: {error}")
        return False
    say(f"wrote {', '.join(os.path.relpath(path) for path in fix.files)}")
    return True


def _deviation(deviation: Deviation, subject: str, if_exact: str, exact: str = "the correct one") -> str:
    """Say how far off an optimizer's gradients were. `if_exact` ends the sentence if they were all correct."""
    gradient = f"{subject} for {deviation.optimizer}" if deviation.optimizer else subject
    updates = counted(deviation.updates, "update" if deviation.optimizer else "backward")
    if not deviation.errors:
        return f"{gradient} was correct in {updates}: {if_exact}"
    iteration, first = deviation.errors[0]
    worst = f"up to {_percent(max(error for _, error in deviation.errors))} off in {updates}"
    if deviation.is_inherited:
        return (
            f"{gradient} was correct until another optimizer's different update had changed the weights, then {worst}"
        )
    return f"{gradient} was {_percent(first)} off {exact} in iteration {iteration}, and {worst}"


def _percent(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "infinitely far"
    return f"{ratio:,.0%}" if ratio >= 0.1 else f"{100 * ratio:.2g}%"


def _cost(fix: Fix, result: Result) -> str:
    saved = result.reference.first.saved_bytes
    if not fix.added_bytes:
        return f"saved activations stay at {size(saved)}"
    growth = f" ({fix.added_bytes / saved:+.1%})" if saved else ""
    return f"up to {size(fix.added_bytes)} more for each backward, beside {size(saved)} of saved activations{growth}"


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
