"""This module decides whether a finished run passes `fail_on`, for the command, pytest and notebooks."""

from __future__ import annotations

from typing import Iterable

from gradsafe_plugins.report.model import Finding, Report
from gradsafe_plugins.report.phrases import counted, first_few, printable, title

NEVER = "never"
_FAILING_SEVERITIES = {"error": ("error",), "warning": ("error", "warning"), NEVER: ()}
LEVELS = tuple(_FAILING_SEVERITIES)
NOT_ENDED = "the run had not ended (it was killed, or is still going)"


def check_level(fail_on: object) -> None:
    if fail_on not in LEVELS:
        raise ValueError(f"fail_on must be one of {', '.join(LEVELS)}, not {fail_on!r}")


def failing(findings: Iterable[Finding], fail_on: str) -> list[Finding]:
    """Return the findings that fail the run. A baseline excuses no finding that stopped it."""
    severities = _FAILING_SEVERITIES[fail_on]
    return [it for it in findings if it.severity in severities and (not it.known or it.outcome == "stopped")]


def gap_in(report: Report) -> str:
    """Return why a lack of findings would prove nothing, or an empty string if the run was checked to its end."""
    if report.ended is False:
        return NOT_ENDED
    return report.cut_short or ("nothing was checked" if report.checked.is_nothing else "")


def failure_of(report: Report, fail_on: str) -> str:
    """Return the last lines of a run that fails, or an empty string if it passes."""
    findings = failing(report.findings, fail_on)
    heading = f"gradsafe: failed (fail on {fail_on}), because"
    if not findings:
        gap = gap_in(report)
        return f"{heading} {printable(gap)}" if gap and fail_on != NEVER else ""
    return "\n  ".join([f"{heading} of {counted(len(findings), 'finding')}:", *first_few(map(brief, findings))])


def brief(finding: Finding) -> str:
    """Return a finding's rule and place on one line."""
    excuse = " (known, but it stopped the run)" if finding.known and finding.outcome == "stopped" else ""
    return printable(title(finding) + excuse)
