"""This module joins several reports into one, usually those of the ranks of a distributed run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Collection, Hashable, Mapping

from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.model import MAX_VICTIMS, Checked, Finding, Report, Site

_ADDED_UP = ("backwards", "steps", "saved_tensors")


@dataclass
class Merged:
    """This class holds a report that was made of several, and where each finding came from."""

    report: Report
    sources: list[str]  # "rank 0", or the file's name where ranks do not tell the reports apart
    seen_in: list[list[str]]  # the sources that hold each finding


def merge(files: Mapping[str, Report]) -> Merged:
    """Join reports, given by their file names. Ranks run in step, so iterations and counts are not added up."""
    cut_short = next((report.cut_short for report in files.values() if report.cut_short), None)
    spots_only = [name for name, report in files.items() if _has_only_blind_spots(report)]
    if spots_only and len(spots_only) < len(files):
        rest = merge({name: report for name, report in files.items() if name not in spots_only})
        spots = [*rest.report.blind_spots, *(spot for name in spots_only for spot in files[name].blind_spots)]
        return replace(rest, report=replace(rest.report, blind_spots=spots, cut_short=cut_short))

    ranks = {report.rank: report for report in files.values() if report.rank is not None}
    reports = files if len(ranks) < len(files) else {f"rank {rank}": ranks[rank] for rank in sorted(ranks)}
    if len(reports) == 1:
        (only,) = reports.values()
        return Merged(only, list(reports), [list(reports) for _ in only.findings])

    findings: dict[Hashable, Finding] = {}
    seen_in: dict[Hashable, dict[str, None]] = {}
    for source, report in reports.items():
        for finding in report.findings:
            key = finding.identity
            findings[key] = _combined(findings[key], finding) if key in findings else finding
            seen_in.setdefault(key, {})[source] = None
    checked = Checked()
    for name in vars(checked):
        counts = [getattr(report.checked, name) for report in reports.values()]
        setattr(checked, name, sum(counts) if name in _ADDED_UP else None if None in counts else max(counts))
    endings = {report.ended for report in reports.values()}
    ended = False if False in endings else None if None in endings else True
    merged = Report(list(findings.values()), _blind_spots(reports), checked, ended=ended, cut_short=cut_short)
    merged.root = next((report.root for report in reports.values() if report.root), None)
    return Merged(merged, list(reports), [list(sources) for sources in seen_in.values()])


def ranks_among(reports: Collection[Report]) -> tuple[set[int], int]:
    """Return the ranks that wrote these, and how many their job has."""
    size = max((report.world_size or 0 for report in reports), default=0)
    return {report.rank for report in reports if report.rank is not None}, size


def missing_ranks(count: int, size: int) -> str:
    return f"no report from {count:,} of {size:,} ranks"


def _has_only_blind_spots(report: Report) -> bool:
    """Return whether this is the report that `gradsafe run` or `exec` stores only to add the job's blind spots."""
    return report.job is not None and report.rank is None and bool(report.blind_spots) and not report.has_trained


def _combined(one: Finding, other: Finding) -> Finding:
    # Keep the worse of the two findings: a stop before a repair, an error before a warning, then the earlier.
    lead = min(one, other, key=lambda f: (f.outcome != "stopped", f.severity != "error", f.iteration))
    victims: dict[Hashable, Site] = {}
    for victim in (*one.victims, *other.victims):
        victims.setdefault((victim.file, victim.line, victim.module, victim.operation), victim)
    return replace(
        lead,
        iteration=min(one.iteration, other.iteration),
        count=max(one.count, other.count),
        copied_bytes=max(one.copied_bytes, other.copied_bytes),
        unchecked_ranks=max(one.unchecked_ranks, other.unchecked_ranks),
        known=one.known and other.known,
        victims=list(victims.values())[:MAX_VICTIMS],
        forward_traceback=one.forward_traceback or other.forward_traceback,
    )


def _blind_spots(reports: Mapping[str, Report]) -> list[str]:
    sources: dict[str, dict[str, None]] = {}
    for source, report in reports.items():
        for spot in [*report.blind_spots, *(["nothing was checked"] if report.checked.is_nothing else [])]:
            sources.setdefault(spot, {})[source] = None
    return [
        spot if len(names) == len(reports) else f"{phrases.sources([*names])}: {spot}"
        for spot, names in sources.items()
    ]
