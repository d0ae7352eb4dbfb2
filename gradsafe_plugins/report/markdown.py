"""This module renders a short report to paste into an issue, for `gradsafe report --markdown`.

Everything that a report holds goes into code spans and code blocks. A backslash would keep Markdown from reading
it, but only there does GitHub also leave `@name` and `#12` alone.
"""

from __future__ import annotations

import re
import textwrap
from dataclasses import replace

from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.merge import Merged
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.report.text import render_finding, summary_line, timelines

_SEVERITIES = {"error": 0, "warning": 1}  # notes come last
_MOST_IN_FULL = 3
_WIDTH = 100
# These limits, in characters, keep the report below GitHub's 65,536, however long the fences must be.
_LONGEST_BLOCK = 5000
_LONGEST_LINE = 400
_LONGEST_SPAN = 200


def render_markdown(merged: Merged) -> str:
    report = merged.report
    ranked = sorted(
        zip(report.findings, merged.seen_in), key=lambda it: (it[0].known, _SEVERITIES.get(it[0].severity, 2))
    )
    parts = ["### gradsafe report", _block(_folded(summary_line(report)))]
    for finding, seen_in in ranked[:_MOST_IN_FULL]:
        parts += _in_full(finding, seen_in if len(merged.sources) > 1 else [])
    others = [phrases.title(finding, _span) for finding, _ in ranked[_MOST_IN_FULL:]]
    for title, items in (("Other findings", others), ("Blind spots", list(map(_span, report.blind_spots)))):
        if items:
            parts += [f"#### {title}", "\n".join(f"- {item}" for item in phrases.first_few(items))]
    return "\n\n".join(parts)


def _in_full(finding: Finding, seen_in: list[str]) -> list[str]:
    message, advice = map(_folded, (finding.message, finding.advice))
    brief = replace(finding, message="\n".join(message), advice="\n".join(advice), timeline=[], corrected=[])
    lines = render_finding(replace(brief, forward_traceback=None), seen_in).split("\n")
    parts = [f"#### {phrases.title(finding, _span)}", _block(lines)]
    traceback = phrases.printable_lines(finding.forward_traceback) if finding.forward_traceback else []
    if details := [*timelines(finding), *traceback]:
        summary = "The order of events" if finding.timeline or finding.corrected else "The forward traceback"
        parts += [f"<details><summary>{summary}</summary>", _block(details), "</details>"]
    return parts


def _folded(prose: str) -> list[str]:
    """Wrap prose into lines, since a code block does not."""
    lines = phrases.printable_lines(prose)
    return [part for line in lines for part in textwrap.wrap(line, _WIDTH - 8, break_on_hyphens=False)]


def _span(text: str) -> str:
    text = _cut(phrases.printable(text), _LONGEST_SPAN)
    fence = _fence(text, 1)
    gap = " " * (not text or text[0] in "` " or text[-1] in "` ")  # Markdown takes one space off each end
    return fence + gap + text + gap + fence


def _block(lines: list[str]) -> str:
    text = _cut("\n".join(_cut(phrases.printable(line), _LONGEST_LINE) for line in lines), _LONGEST_BLOCK)
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    """Return more backticks than the text has in a row, so that it cannot end its own quotation."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
