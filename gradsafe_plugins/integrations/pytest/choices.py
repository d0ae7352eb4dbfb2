"""The settings of a run of pytest, and of each test in it."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, NamedTuple

import pytest

from gradsafe_plugins.job.config import check_report_path, overridden, project_settings, settings_among, validated
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.gate import NEVER
from gradsafe_plugins.report.roots import project_root
from gradsafe_plugins.settings import Settings

_OF_WHOLE_RUN = ("report_path", "baseline")


class Choice(NamedTuple):
    """How one test is checked."""

    settings: Settings
    fail_on: str


class Choices:
    """From pyproject.toml, the job around pytest and pytest's flags, each over the last. Raises ValueError."""

    def __init__(self, config: pytest.Config, job: Job | None) -> None:
        values = overridden(project_settings(config.rootpath), _changed_by(job))
        values.update(validated(_flags(config)))
        settings = settings_among(values)
        self.root = project_root(config.rootpath)
        self.gate = _gate(values)
        # A gate that is always there does not speak of the few tests that somebody picks to work on.
        self.needs_backward = bool(config.option.gradsafe_fail_on) or not _picks_tests(config)
        self.report_path = settings.report_path
        self.baseline = Baseline.read(settings.baseline) if settings.baseline else None
        settings.check_spares_baseline(self.report_path, "--gradsafe-no-baseline")
        if self.report_path is not None:
            check_report_path(self.report_path)
        self._values = {**values, "report_path": None, "baseline": self.baseline}
        self._unmarked = Choice(replace(settings, report_path=None, baseline=self.baseline), self.gate)

    def of(self, item: pytest.Item) -> Choice | None:
        """None if it opts out. The marker closest to the test wins."""
        if _spells_out_error(item):
            return None
        markers = list(item.iter_markers("gradsafe"))
        if not markers:
            return self._unmarked
        values, is_enabled = self._values, True
        for marker in reversed(markers):
            given = dict(marker.kwargs)
            is_enabled = given.pop("enabled", is_enabled)
            if marker.args or not isinstance(is_enabled, bool):
                raise ValueError("it takes enabled=True or False, fail_on and the settings, all by name")
            if not given.keys().isdisjoint(_OF_WHOLE_RUN):
                raise ValueError(f"{' and '.join(_OF_WHOLE_RUN)} belong to the whole run")
            values = overridden(values, validated(given))
        return Choice(settings_among(values), _gate(values)) if is_enabled else None


def _gate(values: dict[str, Any]) -> str:
    """The policy "warn" changes no outcome, unless the user has chosen a gate too."""
    return str(values.get("fail_on", NEVER if values.get("on_violation") == "warn" else "error"))


def _picks_tests(config: pytest.Config) -> bool:
    """By file, by name, by marker, or by their last outcome."""
    words, folder = config.invocation_params.args, config.invocation_params.dir
    has_files = any(word in words and not os.path.isdir(folder / word) for word in config.args)
    return bool(has_files or any(config.getoption(name, None) for name in ("keyword", "markexpr", "lf")))


def _spells_out_error(item: pytest.Item) -> bool:
    """Whether it is a doctest that shows a RuntimeError. That compares the class's name, and can take no marker."""
    examples = getattr(getattr(item, "dtest", None), "examples", ())
    return any((example.exc_msg or "").startswith("RuntimeError") for example in examples)


def _changed_by(job: Job | None) -> dict[str, Any]:
    """The job writes its own report."""
    given, default = vars(job.settings) if job else {}, vars(Settings())
    return {name: value for name, value in given.items() if value != default[name] and name != "report_path"}


def _flags(config: pytest.Config) -> dict[str, Any]:
    option, folder = config.option, config.invocation_params.dir
    paths = {"report_path": option.gradsafe_report, "baseline": option.gradsafe_baseline}
    flags = {name: os.path.join(folder, path) if path else None for name, path in paths.items() if path is not None}
    return flags if option.gradsafe_fail_on is None else {**flags, "fail_on": option.gradsafe_fail_on}
