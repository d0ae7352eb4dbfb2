"""This module lays out findings and the summary line as plain text, to which console.py adds the colour."""

from __future__ import annotations

import unicodedata
from collections import Counter
from itertools import accumulate, takewhile, zip_longest
from typing import Sequence

from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.gate import NOT_ENDED
from gradsafe_plugins.report.model import Checked, Finding, Report, Site, TimelineEntry
from gradsafe_plugins.report.phrases import callers_of, counted, printable, printable_lines

_MAX_SOURCE_WIDTH = 160
_TIMELINE_WIDTH = 96  # after its indent of 4
_GUTTER = "  |  "
_MAX_WRAPS = 4  # the most extra rows, for its title and wrapped lines, that a side-by-side timeline may have
_LEAST_ROOM = 16  # the least width, in characters, of an event's text in a timeline
_MAX_CALLERS = 3
_LEAD_IN = 40  # characters kept before an expression that lies far to the right


def render_finding(finding: Finding, seen_in: Sequence[str] = ()) -> str:
    lines = [printable(f"{finding.severity}[{finding.rule}]: ") + "\n    ".join(printable_lines(finding.message))]
    for place in phrases.excerpts(finding):
        lines += _excerpt(place)
    lines += timelines(finding)
    if finding.forward_traceback:
        lines.append("  forward traceback, from anomaly mode:")
        lines += [f"    {line}" for line in printable_lines(finding.forward_traceback)]
    lines += [printable(f"  {label}: {text}") for label, text in phrases.facts(finding, seen_in)]
    if finding.advice:
        lines.append("  help: " + "\n        ".join(printable_lines(finding.advice)))
    return "\n".join(line.rstrip() for line in "\n".join(lines).split("\n"))


def render_report(report: Report, seen_in: Sequence[Sequence[str]] = ()) -> str:
    """Return a whole report. If it is a merged one, `seen_in` names the ranks of each finding."""
    blocks = [render_finding(finding, ranks or ()) for finding, ranks in zip_longest(report.findings, seen_in)]
    if report.blind_spots:
        blocks.append("\n".join(f"blind spot: {printable(spot)}" for spot in report.blind_spots))
    return "\n\n".join([*blocks, summary_line(report)])


def short_form(shown: Report | Finding) -> str:
    """Return the `repr` of a report or a finding."""
    if isinstance(shown, Finding):
        return printable(f"<Finding: {phrases.title(shown)}, {shown.outcome}>")
    checked = shown.checked
    length = counted(checked.total_iterations or checked.iterations, "iteration")
    parts = [
        "nothing checked" if checked.is_nothing else length,
        _tally(shown.findings) or ("" if checked.is_nothing else "no findings"),
        counted(len(shown.blind_spots), "blind spot") if shown.blind_spots else "",
        "not ended" if shown.ended is False else "",
    ]
    return f"<Report: {'; '.join(filter(None, parts))}>"


def window_line(report: Report, always_on: bool) -> str:
    """Return the summary that is shown when the first, fully checked iterations are over and the run goes on."""
    goes_on = always_on or any(finding.outcome == "repaired" for finding in report.findings)
    return summary_line(report, unfinished="lighter checks go on" if goes_on else "checking ends here")


def _extent(checked: Checked) -> str:
    """Say how much was checked. Comparing values shows a write by any kernel, and not only one through PyTorch."""
    length = checked.iterations + (checked.tripwire_iterations or 0)
    length = min(length, checked.total_iterations or length)  # merged counts may come from different ranks
    span = counted(length, "iteration")
    if checked.unchecked_iterations and checked.total_iterations:
        span = f"{length:,} of {counted(checked.total_iterations, 'iteration')}"
    text = f"checked saved tensors{' and step order' if checked.steps else ''} in {span}"
    if checked.sampled_iterations is None:  # the release that wrote this report compared no values
        return text
    by_value = checked.iterations + checked.sampled_iterations
    if by_value >= length:
        return f"{text} (by comparing values)"
    return f"{text} ({by_value:,} by comparing values, {length - by_value:,} only for writes through PyTorch)"


def summary_line(report: Report, processes: str = "", unfinished: str = "") -> str:
    """Say in one line how long the run was, how much of it was checked and in which processes, and what was found.

    `unfinished` says why this is not the last word on the run.
    """
    checked, unfinished = report.checked, unfinished or (NOT_ENDED if report.ended is False else "")
    if checked.is_nothing:
        length = f" ({counted(checked.total_iterations, 'iteration')} in all)" if checked.total_iterations else ""
        parts = [f"nothing was checked, because no backward ran while checking was on{length}", _tally(report.findings)]
    else:
        is_clean = not (report.blind_spots or checked.unchecked_iterations or report.cut_short)
        verdict = "no findings so far" if unfinished else "clean" if is_clean else "no findings"
        where = f", in {processes}" if processes else ""
        parts = [_extent(checked) + where, _tally(report.findings) or verdict]
    if report.blind_spots:
        first = printable(report.blind_spots[0])
        more = ", ..." if len(report.blind_spots) > 1 else ""
        parts.append(f"{counted(len(report.blind_spots), 'blind spot')} ({first}{more})")
    is_told = any(str(report.cut_short) in spot for spot in report.blind_spots[:1])
    if report.cut_short and not is_told and all(finding.outcome != "stopped" for finding in report.findings):
        parts.append(printable(report.cut_short))
    parts.append(unfinished)
    rank = "" if report.rank is None else f" (rank {report.rank})"
    return f"gradsafe{rank}: {'; '.join(part for part in parts if part)}"


def _tally(findings: list[Finding]) -> str:
    errors = [finding for finding in findings if finding.severity == "error"]
    repaired = sum(finding.outcome == "repaired" for finding in errors)
    parts = [counted(len(errors), "error") + (f" ({repaired} repaired)" if repaired else "")] if errors else []
    counts = Counter(finding.severity for finding in findings)
    parts += [counted(counts[severity], severity) for severity in ("warning", "note") if counts[severity]]
    if known := sum(finding.known for finding in findings):
        parts.append(f"{known:,} known from the baseline")
    if any(finding.outcome == "stopped" for finding in findings):
        parts[-1] += "; the run was stopped"
    return ", ".join(parts)


def _excerpt(place: phrases.Excerpt) -> list[str]:
    site = place.site
    heading = printable(f"  {place.label:<12} {phrases.location(site)} {place.details}").rstrip()
    source, carets = _marked(site)
    if place.role == "needed":
        return [f"{heading}  {source}"]
    lines = [heading]
    if source:
        lines.append(f"{site.line:>9} |  {source}")
    if place.role == "culprit":
        if source:
            lines.append(f"{'':>9} |  {carets}")
        if callers := callers_of(site)[:_MAX_CALLERS]:
            lines.append(printable(f"{'':>9} = called from {phrases.locations(callers)}"))
    if place.folded:
        others = phrases.locations([other.site for other in place.folded[:_MAX_CALLERS]])
        lines.append(printable(f"{'':>9} = {place.more}: {others}{', ...' * (len(place.folded) > _MAX_CALLERS)}"))
    return lines


def _marked(site: Site) -> tuple[str, str]:
    """Return a line, cut so that the expression at fault is in view, and the carets that go under it."""
    before, expression, after = phrases.around_expression(site)
    source = printable(before + expression + after)
    start, end = len(printable(before)), len(printable(before + expression))  # a tab's width depends on its column
    if before and not expression:
        source = source[:_MAX_SOURCE_WIDTH] + "..."
        start, end = len(source) - 3, len(source)
    else:
        if end > _MAX_SOURCE_WIDTH and (dropped := start - _LEAD_IN - 3) > 0:
            source, start, end = "..." + source[dropped + 3 :], start - dropped, end - dropped
        if len(source) > _MAX_SOURCE_WIDTH:
            source = source[:_MAX_SOURCE_WIDTH] + "..."
    return source, " " * _width(source[:start]) + "^" * _width(source[start:end])


def timelines(finding: Finding) -> list[str]:
    """Lay the iteration and its corrected order side by side if they fit, and otherwise one below the other."""
    orders = {"this iteration": finding.timeline, "corrected order": finding.corrected}
    if all(orders.values()):
        for room in (_TIMELINE_WIDTH, (_TIMELINE_WIDTH - len(_GUTTER)) // 2):
            left, right = ([title, *_timeline_rows(finding, entries, room)] for title, entries in orders.items())
            width = max(map(_width, left))
            rows = [_padded(one, width) + _GUTTER + other for one, other in zip_longest(left, right, fillvalue="")]
            is_crowded = max(len(left) - len(finding.timeline), len(right) - len(finding.corrected)) > _MAX_WRAPS
            if max(map(_width, rows)) <= _TIMELINE_WIDTH and not is_crowded:
                return [f"    {row}" for row in rows]
    lines = []
    for title, entries in orders.items():
        if entries:
            lines += [f"  {title}", *(f"    {row}" for row in _timeline_rows(finding, entries, _TIMELINE_WIDTH))]
    return lines


def _timeline_rows(finding: Finding, entries: list[TimelineEntry], room: int) -> list[str]:
    name_of = phrases.event_places(finding)
    places = [printable(name_of(entry.site)) if entry.site else "" for entry in entries]
    width = max(map(_width, places))
    room = max(room - width - 4, _LEAST_ROOM)  # a continuation row is indented by two more spaces
    rows = []
    for place, entry in zip(places, entries):
        joint = " -> " if entry.kind == "backward" else " "
        event = joint.join(filter(None, [phrases.action(entry), ", ".join(entry.optimizers)]))
        parts = _wrapped(printable(event), room)
        if remark := printable(": ".join(part for part in (phrases.role(entry), entry.note) if part)):
            joined = f"{parts[-1]}  <- {remark}"
            if _width(joined) <= room + 2 * (len(parts) == 1):
                parts[-1] = joined
            else:
                parts += _wrapped(f"<- {remark}", room)
        rows += [f"{_padded(place, width)}  {parts[0]}", *(" " * (width + 4) + part for part in parts[1:])]
    return rows


def _wrapped(text: str, room: int) -> list[str]:
    """Break the text at spaces, and inside a word only if that is longer than a line."""
    lines = []
    while (fitting := len(list(takewhile(room.__ge__, accumulate(map(_width, text)))))) < len(text):
        end = text.rfind(" ", 3, fitting + 1)  # an arrow does not stand alone
        lines.append(text[: fitting if end < 0 else end])
        text = text[len(lines[-1]) :].lstrip()
    return [*lines, text]


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """Return how many cells of a terminal the text takes."""
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)
