"""Findings as plain text. console.py adds the colour."""

from __future__ import annotations

import re
import unicodedata
from itertools import zip_longest
from typing import Callable, Sequence

from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.model import Finding, Frame, Report, TimelineEntry
from gradsafe_plugins.report.phrases import counted, printable, printable_lines

_MAX_SOURCE_WIDTH = 160
_MAX_COLUMN_WIDTH = 54
_MAX_CALLERS = 3
# A comment at the end of a line. One that holds a quote may be the inside of a string, so it does not count.
_COMMENT = re.compile(r"\s+#[^'\"]*$")


def render_finding(finding: Finding) -> str:
    lines = _paragraph(f"{finding.severity}[{finding.rule}]: ", finding.message, indent=4)
    for place in phrases.excerpts(finding):
        lines += _excerpt(place)
    if finding.timeline or finding.corrected:
        lines += _timelines(finding)
    if finding.forward_traceback:
        lines.append("  forward traceback, from anomaly mode:")
        lines += [f"    {line}" for line in printable_lines(finding.forward_traceback)]
    lines += [printable(f"  {label}: {text}") for label, text in phrases.facts(finding)]
    if finding.advice:
        lines += _paragraph("  help: ", finding.advice, indent=8)
    return "\n".join(line.rstrip() for line in lines)


def render_report(report: Report, seen_in: Sequence[Sequence[str]] = ()) -> str:
    """For a merged report, `seen_in` names the ranks of each finding."""
    blocks = [render_finding(finding) for finding in report.findings]
    for index, sources in enumerate(seen_in):
        blocks[index] += f"\n  reported by: {printable(', '.join(sources))}"
    if report.blind_spots:
        blocks.append("\n".join(f"blind spot: {printable(spot)}" for spot in report.blind_spots))
    return "\n\n".join([*blocks, summary_line(report)])


def summary_line(report: Report) -> str:
    """One line on what was checked and what was found."""
    checked = report.checked
    if checked.backwards:
        amounts = [
            counted(checked.backwards, "backward"),
            counted(checked.steps, "step"),
            counted(checked.saved_tensors, "saved tensor"),
        ]
        parts = [f"checked {counted(checked.iterations, 'iteration')} ({', '.join(amounts)})"]
        parts.append(_tally(report.findings) or ("no findings" if report.blind_spots else "clean"))
    else:
        parts = ["nothing was checked, because no backward ran while it was watching", _tally(report.findings)]
    if report.blind_spots:
        first = printable(report.blind_spots[0])
        more = ", ..." if len(report.blind_spots) > 1 else ""
        parts.append(f"{counted(len(report.blind_spots), 'blind spot')} ({first}{more})")
    rank = "" if report.rank is None else f" (rank {report.rank})"
    return f"gradsafe{rank}: {'; '.join(part for part in parts if part)}"


def _tally(findings: list[Finding]) -> str:
    errors = [finding for finding in findings if finding.severity == "error"]
    repaired = sum(finding.outcome == "repaired" for finding in errors)
    parts = [counted(len(errors), "error") + (f" ({repaired} repaired)" if repaired else "")] if errors else []
    if len(findings) > len(errors):
        parts.append(counted(len(findings) - len(errors), "warning"))
    if any(finding.outcome == "stopped" for finding in findings):
        parts[-1] += "; the run was stopped"
    return ", ".join(parts)


def _paragraph(label: str, text: str, indent: int) -> list[str]:
    first, *rest = printable_lines(text)
    return [printable(label) + first, *(" " * indent + line for line in rest)]


def _excerpt(place: phrases.Excerpt) -> list[str]:
    site = place.site
    heading = printable(f"  {place.label:<12} {phrases.location(site)} {place.details}").rstrip()
    source = printable(site.source.strip())
    if len(source) > _MAX_SOURCE_WIDTH:
        source = source[:_MAX_SOURCE_WIDTH] + "..."
    if place.role == "needed":
        return [f"{heading}  {source}"]
    lines = [heading]
    if source:
        lines.append(f"{site.line:>9} |  {source}")
    if place.role == "culprit":
        if source:
            lines.append(f"{'':>9} |  {'^' * _width(_COMMENT.sub('', source))}")
        callers = site.stack[-2::-1][:_MAX_CALLERS]
        if callers:
            lines.append(printable(f"{'':>9} = called from {', '.join(map(phrases.location, callers))}"))
    return lines


def _timelines(finding: Finding) -> list[str]:
    name_of = phrases.event_places(finding)
    columns = [
        [title, *_timeline_rows(entries, name_of)]
        for title, entries in (("this iteration", finding.timeline), ("corrected order", finding.corrected))
        if entries
    ]
    if len(columns) == 1:
        return [f"  {columns[0][0]}", *(f"    {row}" for row in columns[0][1:])]
    width = max(map(_width, columns[0]))
    return [f"    {_padded(left, width)}  |  {right}" for left, right in zip_longest(*columns, fillvalue="")]


def _timeline_rows(entries: list[TimelineEntry], name_of: Callable[[Frame], str]) -> list[str]:
    places = [printable(name_of(entry.site)) if entry.site else "" for entry in entries]
    width = max(map(_width, places))
    rows = []
    for place, entry in zip(places, entries):
        rows.append(f"{_padded(place, width)}  {printable(phrases.event(entry))}")
        remark = printable(": ".join(part for part in (entry.role, entry.note) if part))
        if remark and _width(rows[-1] + remark) > _MAX_COLUMN_WIDTH:
            rows.append(" " * (width + 2))
        if remark:
            rows[-1] += f"  <- {remark}"
    return rows


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """In terminal cells."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 0 if unicodedata.combining(c) else 1 for c in text)
