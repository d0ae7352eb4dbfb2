"""Whether a finished run passes `fail_on`, and if not, why."""

from __future__ import annotations

from typing import Iterable

from gradsafe_plugins.report.model import Finding, Report
from gradsafe_plugins.report.phrases import counted, location, printable

NEVER = "never"
_FAILING_SEVERITIES = {"error": ("error",), "warning": ("error", "warning"), NEVER: ()}
LEVELS = tuple(_FAILING_SEVERITIES)
_MAX_LISTED = 10
NOT_ENDED = "the run had not ended (it was killed, or is still going)"


def check_level(fail_on: object) -> None:
    if fail_on not in LEVELS:
        raise ValueError(f"fail_on must be one of {', '.join(LEVELS)}, not {fail_on!r}")


def failing(findings: Iterable[Finding], fail_on: str) -> list[Finding]:
    """A baseline excuses no finding that stopped the run."""
    severities = _FAILING_SEVERITIES[fail_on]
    return [it for it in findings if it.severity in severities and (not it.known or it.outcome == "stopped")]


def gap_in(report: Report) -> str:
    """Why a lack of findings would prove nothing; empty for a run that was checked to its end."""
    if report.ended is False:
        return NOT_ENDED
    return report.cut_short or ("nothing was checked" if report.checked.is_nothing else "")


def failure_of(report: Report, fail_on: str) -> str:
    """The run's last lines if it fails; otherwise empty."""
    findings = failing(report.findings, fail_on)
    heading = f"gradsafe: failed (fail on {fail_on}), because"
    if not findings:
        gap = gap_in(report)
        return f"{heading} {printable(gap)}" if gap and fail_on != NEVER else ""
    lines = [f"{heading} of {counted(len(findings), 'finding')}:", *(f"  {brief(it)}" for it in findings[:_MAX_LISTED])]
    if len(findings) > _MAX_LISTED:
        lines.append(f"  and {len(findings) - _MAX_LISTED} more")
    return "\n".join(lines)


def brief(finding: Finding) -> str:
    """Its rule and its place, on one line."""
    place = f" at {location(finding.culprit)}" if finding.culprit else ""
    excuse = " (known, but it stopped the run)" if finding.known and finding.outcome == "stopped" else ""
    return printable(f"{finding.severity}[{finding.rule}]{place}{excuse}")
