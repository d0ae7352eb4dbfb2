"""A report as SARIF 2.1.0, which code hosts and editors show beside the source."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradsafe_plugins.explanations import CATALOGUE, as_text
from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.gate import gap_in
from gradsafe_plugins.report.model import Finding, Frame, Report
from gradsafe_plugins.report.roots import project_root, within

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_BASE = "%SRCROOT%"
_MARKUP = str.maketrans({"[": r"\[", "]": r"\]", "{": "{{", "}": "}}"})  # of links and placeholders


def render_sarif(report: Report, version: str, has_baseline: bool) -> str:
    """`version` is gradsafe's. Without a baseline, no result is called new."""
    rules = list(dict.fromkeys(finding.rule for finding in report.findings))
    results = [{**_result(finding, report.root), "ruleIndex": rules.index(finding.rule)} for finding in report.findings]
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
        "originalUriBaseIds": {_BASE: {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> dict[str, Any]:
    explanation = CATALOGUE.get(name)
    if explanation is None:  # of a later release
        return {"id": name}
    return {
        "id": name,
        "shortDescription": {"text": explanation.summary},
        "help": {"text": as_text(name), "markdown": explanation.body},
        "defaultConfiguration": {"level": explanation.severity},
    }


def _result(finding: Finding, root: str | None) -> dict[str, Any]:
    places = [place for place in phrases.excerpts(finding) if not place.site.file.startswith("<")]
    main = next((place for place in places if place.role == "culprit"), places[0] if places else None)
    related = [place for place in places if place is not main]
    text = f"{finding.message}. Help: {finding.advice}" if finding.advice else finding.message
    if finding.culprit and finding.culprit.file.startswith("<"):  # a cell or a doctest has no file to point at
        text = f"At {phrases.location(finding.culprit)}: {text}"
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _message(text),
        "locations": [_location(main.site, root, f"{main.label} {main.details}")] if main else [],
        "relatedLocations": [
            {"id": number, **_location(place.site, root, f"{place.label} {place.details}")}
            for number, place in enumerate(related, 1)
        ],
        "occurrenceCount": max(finding.count, 1),
        "properties": {"outcome": finding.outcome, "stockPyTorch": finding.stock_pytorch},
    }


def _location(frame: Frame, root: str | None, label: str) -> dict[str, Any]:
    physical: dict[str, Any] = {"artifactLocation": _artifact(frame.file, root)}
    if frame.line > 0:
        physical["region"] = {"startLine": frame.line, "snippet": {"text": frame.source}}
    return {"physicalLocation": physical, "message": _message(label.strip())}


def _artifact(file: str, root: str | None) -> dict[str, str]:
    name, in_project = within(file, os.getcwd()), within(file, root)
    if name is None and in_project is not None:  # the run may have been made in another checkout, or a container
        local = os.path.join(project_root() or "", in_project)
        name = within(local, os.getcwd()) if os.path.isfile(local) else None
    if name is None and os.path.isabs(file):
        return {"uri": Path(file).as_uri()}
    return {"uri": quote(os.fsencode(name or file)), "uriBaseId": _BASE}


def _message(text: str) -> dict[str, str]:
    return {"text": text.translate(_MARKUP)}
