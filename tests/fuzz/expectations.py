"""The recorded outcome of each seed that CI runs.

A seed draws only features that the torch and the device have, so each pair has its own file in `expected/`.
"""

from pathlib import Path

from fuzz.features import TORCH
from fuzz.verdicts import culprit_line

CI_SEEDS = range(300)

_HEADER = "# Seed, plot, outcome and the lines that the findings name. `python -m fuzz --record` rewrites this file."


def path_for(device):
    name = device.type if device.type in ("cpu", "cuda") else "second"
    return Path(__file__).with_name("expected") / f"torch{TORCH[0]}.{TORCH[1]}-{name}.txt"


def line_for(verdict):
    findings = verdict.checked.findings if verdict.checked else []
    culprits = " ".join(str(line or "?") for line in sorted({culprit_line(finding) or 0 for finding in findings}))
    return f"{verdict.program.seed:<3} {verdict.program.plot:<13} {verdict.outcome:<15} {culprits}".rstrip()


def read(device):
    """Return the recorded lines, one for each of `CI_SEEDS`."""
    return path_for(device).read_text().splitlines()[1:]


def write(device, lines):
    path_for(device).write_text("\n".join([_HEADER, *lines, ""]))
