"""This module works out the settings of a run of pytest, and of each test in it, for tests.py and summary.py."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import pytest

from gradsafe_plugins.job.config import check_report_path, overridden, project_settings, settings_among, validated
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.gate import NEVER
from gradsafe_plugins.report.roots import project_root
from gradsafe_plugins.settings import Settings


class Choice(NamedTuple):
    """A Choice says how one test is checked."""

    settings: Settings
    fail_on: str


class Choices:
    """Choices merges pyproject.toml, an outer job's settings and pytest's flags. Later ones win; bad ones raise."""

    def __init__(self, config: pytest.Config, job: Job | None) -> None:
        values = overridden(project_settings(config.rootpath), _changed_by(job))
        values.update(validated(_flags(config)))
        settings = settings_among(values)
        self.root = project_root(config.rootpath)
        self.fail_on = _fail_on(values)
        # A run with no backward fails, unless the command picks a few tests and does not pass --gradsafe-fail-on.
        self.needs_backward = bool(config.option.gradsafe_fail_on) or not _picks_tests(config)
        self.report_path = settings.report_path
        self.baseline = Baseline.read(settings.baseline) if settings.baseline else None
        settings.check_spares_baseline(self.report_path, "--gradsafe-no-baseline")
        if self.report_path is not None:
            check_report_path(self.report_path)
        self._values = {**values, "report_path": None, "baseline": self.baseline}

    def of(self, item: pytest.Item) -> Choice | None:
        """Return how the test is checked, or None if it opts out. The marker closest to the test wins."""
        if _spells_out_error(item):
            return None
        values, is_enabled = self._values, True
        for marker in reversed(list(item.iter_markers("gradsafe"))):
            given = dict(marker.kwargs)
            is_enabled = given.pop("enabled", is_enabled)
            if marker.args or not isinstance(is_enabled, bool):
                raise ValueError("it takes enabled=True or False, fail_on and the settings, all by name")
            if "report_path" in given or "baseline" in given:
                raise ValueError("report_path and baseline belong to the whole run")
            values = overridden(values, validated(given))
        return Choice(settings_among(values), _fail_on(values)) if is_enabled else None


def _fail_on(values: dict[str, Any]) -> str:
    """Return the level that fails a test. With `on_violation="warn"` none does, unless the user has chosen one."""
    return str(values.get("fail_on", NEVER if values.get("on_violation") == "warn" else "error"))


def _picks_tests(config: pytest.Config) -> bool:
    """Return whether the command picks tests by file, by name, by marker, or by their last outcome."""
    words, folder = config.invocation_params.args, config.invocation_params.dir
    has_files = any(word in words and not os.path.isdir(folder / word) for word in config.args)
    return bool(has_files or any(config.getoption(name, None) for name in ("keyword", "markexpr", "lf")))


def _spells_out_error(item: pytest.Item) -> bool:
    """Return whether the item is a doctest that expects a RuntimeError. It needs that class, and takes no marker."""
    examples = getattr(getattr(item, "dtest", None), "examples", ())
    return any((example.exc_msg or "").startswith("RuntimeError") for example in examples)


def _changed_by(job: Job | None) -> dict[str, Any]:
    """Return the job's settings that are not defaults, but for `report_path`, since the job writes its own report."""
    given, default = vars(job.settings) if job else {}, vars(Settings())
    return {name: value for name, value in given.items() if value != default[name] and name != "report_path"}


def _flags(config: pytest.Config) -> dict[str, Any]:
    option, folder = config.option, config.invocation_params.dir
    paths = {"report_path": option.gradsafe_report, "baseline": option.gradsafe_baseline}
    flags = {name: os.path.join(folder, path) if path else None for name, path in paths.items() if path is not None}
    return flags if option.gradsafe_fail_on is None else {**flags, "fail_on": option.gradsafe_fail_on}
