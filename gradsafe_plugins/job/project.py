"""The table [tool.gradsafe] of a project's pyproject.toml."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any, Mapping

from gradsafe_plugins.report.gate import check_level
from gradsafe_plugins.settings import Settings, ignore_entry_from

_OUR_NAME = re.compile(r"gradsafe([-_]plugins)?", re.IGNORECASE)
_OPENS_TABLE = re.compile(rb"(?:^|[\r\n])(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[ \t\[]*tool\W+gradsafe\b(?!-)")


def project_settings(folder: str | os.PathLike[str] = ".") -> dict[str, Any]:
    """The checked values of the nearest table at or above `folder`, within its repository, with absolute paths.

    Raises ValueError that names the file and what is wrong in it.
    """
    try:
        start = Path(os.path.abspath(folder))
    except OSError:  # the current folder was removed
        return {}
    for home in (start, *start.parents):
        path = home / "pyproject.toml"
        try:
            table = _table_in(path)
            if table is not None:
                return _with_paths_from(home, checked(table))
        except ValueError as error:
            cause = str(error).replace("True or False", "true or false").replace(" or None", "")  # as TOML has it
            raise ValueError(f"[tool.gradsafe] in {path}: {cause}") from None
        if os.path.exists(home / ".git"):
            break
    return {}


def checked(values: object) -> dict[str, Any]:
    """Settings by their names, and `fail_on`. Raises ValueError that lists the choices."""
    if not isinstance(values, dict):
        raise ValueError(f"it must be a table, not {values!r}")
    keys = [*Settings.names(), "fail_on"]
    for key in values:
        if key not in keys:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(keys)}")
    check_level(values.get("fail_on", "error"))
    if isinstance(values.get("ignore"), (bool, dict)):
        raise ValueError(f"ignore must be a list of 'rule' or 'rule:path[:line]', not {values['ignore']!r}")
    settings = settings_among(values)
    return {key: getattr(settings, key, value) for key, value in values.items()}


def settings_among(values: Mapping[str, Any]) -> Settings:
    return Settings(**{name: value for name, value in values.items() if name != "fail_on"})


def overridden(values: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """`ignore` adds up, as it does for one checker inside another."""
    return {**values, **by, "ignore": (*values.get("ignore", ()), *by.get("ignore", ()))}


def _table_in(path: Path) -> object:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    bare = content.replace(b"\0", b"")  # so that a table in UTF-16 is refused, not passed over
    if b"gradsafe" not in bare.lower():
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        if _OPENS_TABLE.search(bare):
            raise ValueError(f"the file is not valid TOML in UTF-8 ({error})") from None
        return None  # it is not ours to complain about
    _check_name(document)
    tools = document.get("tool")
    return tools.get("gradsafe") if isinstance(tools, dict) else None


def _check_name(document: dict[str, Any]) -> None:
    """A gate in a misnamed table would let everything pass."""
    for prefix, tables in (("", document), ("tool.", document.get("tool")), ("tools.", document.get("tools"))):
        for name in filter(_OUR_NAME.fullmatch, tables if isinstance(tables, dict) else ()):
            if prefix + name != "tool.gradsafe":
                raise ValueError(f"the table is misnamed [{prefix}{name}]")


def _with_paths_from(home: Path, values: dict[str, Any]) -> dict[str, Any]:
    for name in values.keys() & {"report_path", "baseline"}:
        values[name] = os.path.join(home, values[name])
    if "ignore" in values:
        values["ignore"] = tuple(ignore_entry_from(home, entry) for entry in values["ignore"])
    return values
