"""This module renders a report as SARIF 2.1.0 for `gradsafe report --sarif`. Code hosts show that beside the source."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradsafe_plugins.explanations import CATALOGUE, as_text
from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.gate import gap_in
from gradsafe_plugins.report.model import Finding, Frame, Report, Site
from gradsafe_plugins.report.roots import ELSEWHERE, project_root, within

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_BASE = "%SRCROOT%"
_MARKUP = str.maketrans({"[": r"\[", "]": r"\]", "{": "{{", "}": "}}"})  # escapes SARIF's link syntax and braces


def render_sarif(report: Report, version: str, has_baseline: bool, stored_in: str) -> str:
    """Render a redacted report that came from the file `stored_in`. Without a baseline, no result is called new."""
    rules = list(dict.fromkeys(finding.rule for finding in report.findings))
    last_resort = Frame(within(os.path.abspath(stored_in), project_root()) or os.path.basename(stored_in), 1)
    results = [{**_result(finding, last_resort), "ruleIndex": rules.index(finding.rule)} for finding in report.findings]
    if has_baseline or any(finding.known for finding in report.findings):
        for result, finding in zip(results, report.findings):
            result["baselineState"] = "unchanged" if finding.known else "new"
    gaps = [*report.blind_spots, *["nothing was checked"] * report.checked.is_nothing]
    invocation = {
        "executionSuccessful": not gap_in(report),
        "toolExecutionNotifications": [{"level": "warning", "message": _message(gap)} for gap in gaps],
    }
    driver = {"name": "gradsafe", "version": version, "rules": list(map(_rule, rules))}
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "originalUriBaseIds": {_BASE: {"description": {"text": "The top of the repository."}}},
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> dict[str, Any]:
    explanation = CATALOGUE.get(name)
    if explanation is None:  # a rule from a later release
        return {"id": name}
    return {
        "id": name,
        "shortDescription": {"text": explanation.summary},
        "help": {"text": as_text(name), "markdown": explanation.body},
        "defaultConfiguration": {"level": explanation.severity},
    }


def _result(finding: Finding, last_resort: Frame) -> dict[str, Any]:
    """Describe a finding. GitHub rejects a whole file if one result has no location among the repository's files."""
    places = [place for shown in phrases.excerpts(finding) for place in (shown, *shown.folded)]
    located = [(_in_project(place.site), f"{place.label} {place.details}") for place in places]
    main, *related = [(frame, label) for frame, label in located if frame] or [(last_resort, "reported")]
    text = f"{finding.message}. Help: {finding.advice}" if finding.advice else finding.message
    if finding.culprit and main[0] is not finding.culprit:
        text = f"At {phrases.location(finding.culprit)}: {text}"
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _message(text),
        "locations": [_location(*main)],
        "relatedLocations": [{"id": number, **_location(*place)} for number, place in enumerate(related, 1)],
        "occurrenceCount": max(finding.count, 1),
        "properties": {"outcome": finding.outcome, "stockPyTorch": finding.stock_pytorch},
    }


def _in_project(site: Site) -> Frame | None:
    """Return the site, or its nearest caller if it lies in a package, a cell or a doctest."""
    frames = (site, *reversed(site.stack))
    return next((frame for frame in frames if frame.file and not frame.file.startswith(("<", ELSEWHERE))), None)


def _location(frame: Frame, label: str) -> dict[str, Any]:
    artifact = {"uri": quote(os.fsencode(_from_top(frame.file))), "uriBaseId": _BASE}
    region = {"startLine": max(frame.line, 1), "snippet": {"text": frame.source}}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}, "message": _message(label.strip())}


def _from_top(file: str) -> str:
    """Return a path from the repository's top. A run in a copy without `.git` may have started its paths deeper."""
    top, here = project_root() or "", Path.cwd()
    paths = (os.path.join(folder, file) for folder in (Path(top), here, *here.parents))
    return next((name for path in paths if os.path.isfile(path) and (name := within(path, top))), file)


def _message(text: str) -> dict[str, str]:
    return {"text": text.translate(_MARKUP)}
