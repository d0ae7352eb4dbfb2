"""Whether an edit brought the findings closer to none."""

from __future__ import annotations

import os
from difflib import SequenceMatcher
from typing import Mapping, Sequence

from gradsafe_plugins.fix.trial import Line, Outcome
from gradsafe_plugins.report.model import MAX_VICTIMS, Finding, Site

LineMaps = Mapping[str, Mapping[int, int]]  # real path -> line after an edit -> line before it


def lack_of_progress(old: Outcome, new: Outcome, origins: LineMaps, targets: Sequence[Finding]) -> str:
    before, after = _faults(old.report.findings, {}), _faults(new.report.findings, origins)
    if added := [rule for rule, _, victim in after - before if victim is None]:
        return f"it causes a new {min(added)} finding"
    # A victim that merely goes by another name is no progress, and one may have been hidden by the cap on their number.
    is_capped = any(len(finding.victims) >= MAX_VICTIMS for finding in targets)
    remains = _faults(targets, {}) <= after or (len(after) >= len(before) and not is_capped)
    return "the finding remains" if remains else ""


def place_before(site: Site | None, origins: LineMaps) -> Line | None:
    if site is None:
        return None
    path = os.path.realpath(site.file)
    return path, origins[path].get(site.line, 0) if path in origins else site.line


def _faults(findings: Sequence[Finding], origins: LineMaps) -> set[tuple[str, Line | None, object]]:
    """Each rule and culprit, alone and with each victim, at the lines that they had before the edit."""
    found: set[tuple[str, Line | None, object]] = set()
    for finding in findings:
        culprit = place_before(finding.culprit, origins)
        found.add((finding.rule, culprit, None))
        for victim in finding.victims:
            saver = victim.operation, (victim.module or "").partition(".")[2]
            found.add((finding.rule, culprit, (place_before(victim, origins), saver)))
    return found


def line_origins(before: bytes, after: bytes) -> dict[int, int]:
    """For each line that was kept, changed or moved, the number that it had."""
    old, new = ([line.strip() for line in data.splitlines()] for data in (before, after))
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    gone = {old[index]: index for tag, first, last, _, _ in blocks if tag != "equal" for index in range(first, last)}
    origins = {}
    for tag, first, last, start, stop in blocks:
        for index in range(start, stop):
            if tag != "equal" and new[index] in gone:
                origins[index + 1] = gone[new[index]] + 1
            elif first < last:
                origins[index + 1] = min(first + index - start, last - 1) + 1
    return origins
