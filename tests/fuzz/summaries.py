"""Verdicts as text: one in full, or many as counts."""

import traceback
from collections import Counter, defaultdict

from fuzz.verdicts import FAILURES, PASSES, culprit_line


def describe(verdict):
    program = verdict.program
    lines = [f"seed {program.seed} ({program.plot}), Checker(**{program.settings})"]
    lines += [f"features: {', '.join(sorted(program.features))}", _numbered(program.text)]
    lines += ["its oracle, in which every saved tensor is copied too:", _numbered(program.oracle)]
    lines.append(f"overwritten before backward read it, by way of: {sorted(verdict.oracle.overwritten)}")
    lines.append(f"the lines that may be named: {sorted(verdict.oracle.guilty_lines)}")
    for name, run in (("oracle", verdict.oracle), ("stock", verdict.stock), ("gradsafe", verdict.checked)):
        if run is not None:
            lines += _describe_run(name, run, verdict.oracle)
    return "\n".join([*lines, f"{verdict.outcome}: {verdict.reason}"])


def in_one_line(verdict):
    return f"seed {verdict.program.seed} ({verdict.program.plot}): {verdict.outcome}: {verdict.reason}".rstrip(": ")


def _numbered(text):
    return "\n".join(f"{number:3} {line}" for number, line in enumerate(text.splitlines(), 1))


def _describe_run(name, run, oracle):
    gradients = zip(run.values[::3], oracle.values[::3])
    errors = " ".join(f"{(got - expected).norm() / expected.norm():.1g}" for got, expected in gradients)
    lines = [f"{name}: relative error of each step's gradient: {errors or 'no step'}"]
    if run.live_activations:
        lines.append(f"  activations alive after each forward: {run.live_activations}")
    for finding in run.findings:
        lines.append(f"  {finding.rule}, {finding.outcome}, culprit at line {culprit_line(finding)}: {finding.message}")
    if run.error is not None:
        lines.append("".join(traceback.format_exception(type(run.error), run.error, run.error.__traceback__, -3)))
    return lines


class Tally:
    """Counts verdicts without keeping their tensors."""

    def __init__(self):
        self.seeds = {outcome: defaultdict(list) for outcome in (*PASSES, *FAILURES)}  # by outcome, then reason
        self.faulty = Counter()

    def add(self, verdict):
        self.seeds[verdict.outcome][verdict.reason].append(verdict.program.seed)
        self.faulty[verdict.outcome] += verdict.faulty

    def count(self, *outcomes):
        return sum(len(seeds) for outcome in outcomes for seeds in self.seeds[outcome].values())

    def __str__(self):
        faulty, stopped, repaired = sum(self.faulty.values()), self.faulty["stopped"], self.faulty["repaired"]
        lines = [f"{self.count(*self.seeds)} programs, {faulty} faulty"]
        lines += [f"{self.count(outcome):7} {outcome}" for outcome in self.seeds]
        lines.append(f"faulty programs stopped rather than repaired: {stopped / max(stopped + repaired, 1):.1%}")
        for outcome in ("stopped", "missed-as-stock", "illegal", *FAILURES):
            reasons = sorted(self.seeds[outcome].items(), key=lambda item: -len(item[1]))
            lines += [f"{outcome}:"] if reasons else []
            for reason, seeds in reasons:
                shown = seeds if outcome in FAILURES else seeds[:3]
                lines.append(f"{len(seeds):7} {reason} (seeds {' '.join(map(str, shown))})")
        return "\n".join(lines)
