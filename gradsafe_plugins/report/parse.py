"""This module reads a JSON report back, and checks every field against the dataclasses of model.py."""

from __future__ import annotations

import json
import os
from dataclasses import MISSING, fields
from typing import Any, cast

from gradsafe_plugins.report import model
from gradsafe_plugins.report.model import SCHEMA, Checked, Finding, Frame, Report, Site, TimelineEntry

MAX_REPORT_MB = 64

_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Checked, Finding, Frame, Site, TimelineEntry)}
_SCALARS = {"str": (str, "text"), "int": (int, "a whole number"), "bool": (bool, "true or false")}
_CHOICES = {"severity": ("error", "warning", "note"), "outcome": ("repaired", "stopped", "flagged")}
_LARGEST_NUMBER = 2**63
# Ten times what one run writes, since pytest merges runs, and a stop or a corrected order may add to a full list.
_LONGEST_LISTS = {
    "Finding": 10 * model.MAX_FINDINGS,
    "Site": 10 * model.MAX_VICTIMS,
    "Frame": 10 * model.MAX_STACK,
    "TimelineEntry": 10 * model.MAX_TIMELINE,
    "str": 100_000,
}


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a JSON report that this release of gradsafe, or an earlier one, has written.

    Args:
        path: The file that `--report` or `report_path` named. Each rank of a distributed run has its own.

    Raises:
        ValueError: The file is unreadable, damaged or of a newer schema. The message names the file and the cause.

    Example:
        >>> from gradsafe_plugins.report.storage import read_report
        >>> [finding.rule for finding in read_report("report.json").findings]
        ['saved-tensor-mutated']
    """
    limit = MAX_REPORT_MB * 2**20
    try:
        with open(path, "rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise ValueError(f"it is larger than {MAX_REPORT_MB} MB, the limit for a report")
        return report_from_json(content)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read the report {os.fspath(path)!r}: {cause}") from None


def report_from_json(content: bytes) -> Report:
    """Parse a report, or raise a ValueError that names the damaged field. Keys of later releases are skipped."""
    if not content.strip():
        raise ValueError("the file is empty")
    try:
        data = json.loads(content, object_pairs_hook=_without_duplicates)
    except UnicodeDecodeError:
        raise ValueError("it is not JSON text in UTF-8, UTF-16 or UTF-32") from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a gradsafe report") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is damaged or not JSON ({error})") from None

    if not isinstance(data, dict) or "schema" not in data:
        raise ValueError('it is not a gradsafe report: it has no "schema"')
    schema = data["schema"]
    if type(schema) is not int or schema < 1:
        raise _mismatch("schema", "a positive whole number", schema)
    if schema > SCHEMA:
        raise ValueError(f"it has schema {schema}, and this gradsafe reads up to {SCHEMA}; upgrade gradsafe-plugins")
    if "findings" not in data:
        raise ValueError("findings is missing")
    return cast(Report, _instance(Report, data, ""))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key[:40]!r} appears twice in one object")
        result[key] = value
    return result


def _instance(kind: Any, data: object, where: str) -> Any:
    if not isinstance(data, dict):
        raise _mismatch(where, "an object", data)
    values = {}
    for field in fields(kind):
        place = f"{where}.{field.name}".lstrip(".")
        if field.name in data:
            values[field.name] = _value(str(field.type), data[field.name], place)
            if field.name in _CHOICES and data[field.name] not in _CHOICES[field.name]:
                raise _mismatch(place, f"one of {', '.join(_CHOICES[field.name])}", data[field.name])
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{place} is missing")
    return kind(**values)


def _value(annotation: str, data: object, where: str) -> Any:
    # Annotations are read as text, since Python 3.8 cannot evaluate `list[Site]` or `str | None`.
    if annotation.endswith(" | None"):
        return None if data is None else _value(annotation[: -len(" | None")], data, where)
    if annotation in _CLASSES:
        return _instance(_CLASSES[annotation], data, where)
    container, _, inner = annotation[:-1].partition("[")
    if container == "list":
        if not isinstance(data, list):
            raise _mismatch(where, "a list", data)
        if len(data) > _LONGEST_LISTS[inner]:
            raise ValueError(f"{where} has {len(data):,} entries, and the limit is {_LONGEST_LISTS[inner]:,}")
        return [_value(inner, entry, f"{where}[{index}]") for index, entry in enumerate(data)]
    if container == "dict":
        if not isinstance(data, dict):
            raise _mismatch(where, "an object", data)
        return {key: _value("str", entry, f"{where}[{key[:40]!r}]") for key, entry in data.items()}
    expected, description = _SCALARS[annotation]
    if type(data) is not expected:
        raise _mismatch(where, description, data)
    # Python gives line -1 to code that belongs to no line.
    if isinstance(data, int) and not (-1 if where.endswith(".line") else 0) <= data < _LARGEST_NUMBER:
        raise _mismatch(where, "a number from 0 to 2**63", data)
    return data


def _mismatch(where: str, expected: str, data: object) -> ValueError:
    found = "an object" if isinstance(data, dict) else "a list" if isinstance(data, list) else json.dumps(data)[:40]
    return ValueError(f"{where} should be {expected}, not {found}")
