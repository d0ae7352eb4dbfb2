"""Settings reach a job from flags and from [tool.gradsafe] in pyproject.toml. This module reads and checks both.

The commands, the pytest plugin and the notebook's magic share it. They hold the values in a dict, which has the
fields of `Settings` and `fail_on`.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any, Iterable, Mapping

from gradsafe_plugins.report.gate import LEVELS, NEVER, check_level
from gradsafe_plugins.report.storage import check_writable
from gradsafe_plugins.settings import POLICIES, Settings, ignore_entry_from

KEYS = (*Settings.names(), "fail_on")
_OUR_NAME = re.compile(r"gradsafe([-_]plugins)?", re.IGNORECASE)
_OPENS_TABLE = re.compile(rb"(?:^|[\r\n])(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[ \t\[]*tool\W+gradsafe\b(?!-)")


def add_settings(parser: argparse.ArgumentParser) -> None:
    # An omitted flag sets no attribute, so a flag that is given wins over pyproject.toml even with the default value.
    add = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--check-iters",
        type=lambda text: int(text) if text.isdecimal() else text,  # Settings rejects any word but "all"
        metavar="N|all",
        help=f"how many of the first iterations get every check; lighter ones follow (default: {Settings.check_iters})",
    )
    add(
        "--on-violation",
        choices=POLICIES,
        help="what to do about an error: patch repairs it and keeps training, raise stops the run, anomaly "
        "stops it once PyTorch's anomaly mode has a traceback, and warn only reports it "
        f"(default: {Settings.on_violation})",
    )
    add("--strict", action="store_true", help="count warnings as errors, which stop the run")
    add("--no-strict", dest="strict", action="store_false", help="let the run go on after a warning (the default)")
    add(
        "--ignore",
        action="append",
        metavar="RULE[:PATH[:LINE]]",
        help="silence a rule, everywhere or in one place; can be repeated",
    )
    add("--report", dest="report_path", metavar="FILE", help="write the report to this JSON file")
    add(
        "--max-copy-mb",
        type=float,
        metavar="MB",
        help=f"the most memory that copies of saved tensors may hold at once (default: {Settings.max_copy_mb})",
    )
    add("--always-on", action="store_true", help="go on checking after the first --check-iters (the default)")
    add(
        "--no-always-on",
        dest="always_on",
        action="store_false",
        help="stop checking after the first --check-iters, unless something needed a repair",
    )
    add_fail_on(parser)


def add_fail_on(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("failing a CI job", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--fail-on",
        choices=LEVELS,
        help="finish, then exit with 1 if there is such a finding or a worse one, repaired or not, "
        f"if nothing was checked, or if the run was killed or crashed (default: {NEVER})",
    )
    add("--baseline", metavar="REPORT.json", help="an earlier report, whose findings are repaired but fail nothing")
    add("--no-baseline", dest="baseline", action="store_const", const=None, help="use no baseline, as when making one")
    add_no_config(parser)


def add_no_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-config", action="store_true", help="do not read [tool.gradsafe] in pyproject.toml")


def check_report_path(path: str | os.PathLike[str], programs: Iterable[str] = ()) -> None:
    """Raise ValueError if a report cannot be written there, or would replace a program, as in `--report train.py`."""
    check_writable(path)
    if str(path).lower().endswith((".py", ".ipynb")) or os.path.realpath(path) in map(os.path.realpath, programs):
        raise ValueError(f"the report {path} would overwrite a program; name a .json file")


def project_settings(folder: str | os.PathLike[str] = ".") -> dict[str, Any]:
    """Return the nearest [tool.gradsafe] at or above `folder`, within its repository, with absolute paths.

    Raise a ValueError that names the file if anything is wrong in it.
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
                return _with_paths_from(home, validated(table))
        except ValueError as error:
            cause = str(error).replace("True or False", "true or false").replace(" or None", "")  # TOML's spelling
            raise ValueError(f"[tool.gradsafe] in {path}: {cause}") from None
        if os.path.exists(home / ".git"):
            break
    return {}


def validated(values: object) -> dict[str, Any]:
    """Return the values as `Settings` normalizes them, or raise a ValueError that lists the choices."""
    if not isinstance(values, dict):
        raise ValueError(f"it must be a table, not {values!r}")
    for key in values:
        if key not in KEYS:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(KEYS)}")
    check_level(values.get("fail_on", "error"))
    if isinstance(values.get("ignore"), (bool, dict)):
        raise ValueError(f"ignore must be a list of 'rule' or 'rule:path[:line]', not {values['ignore']!r}")
    settings = settings_among(values)
    return {key: getattr(settings, key, value) for key, value in values.items()}


def settings_among(values: Mapping[str, Any]) -> Settings:
    return Settings(**{name: value for name, value in values.items() if name in Settings.names()})


def overridden(values: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` updated with `by`. `ignore` adds up, as it does for one checker inside another."""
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
        return None  # the file is broken, but it has no [tool.gradsafe]
    _check_name(document)
    tools = document.get("tool")
    return tools.get("gradsafe") if isinstance(tools, dict) else None


def _check_name(document: dict[str, Any]) -> None:
    """Refuse a misnamed table, since a `fail_on` in it would silently let everything pass."""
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
