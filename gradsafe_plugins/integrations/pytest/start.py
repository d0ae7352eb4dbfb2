"""Sets a run of pytest up for `--gradsafe`."""

from __future__ import annotations

from contextlib import ExitStack

import pytest

from gradsafe_plugins.integrations.pytest import TESTS
from gradsafe_plugins.integrations.pytest.choices import Choices
from gradsafe_plugins.integrations.pytest.summary import Summary
from gradsafe_plugins.integrations.pytest.tests import Tests, has_torch
from gradsafe_plugins.integrations.unedited import attach_when_imported
from gradsafe_plugins.job import process


def start(config: pytest.Config) -> None:
    if not hasattr(pytest, "StashKey"):
        raise pytest.UsageError(f"--gradsafe needs pytest 7 or later, not {pytest.__version__}")
    follower = process.current()
    job = follower.job if follower else None
    try:
        choices = Choices(config, job)
    except ValueError as error:
        raise pytest.UsageError(f"--gradsafe: {error}") from None
    undo = ExitStack()
    config.add_cleanup(undo.close)
    # Under `gradsafe run` or `exec`, each test's checker would otherwise join the job's, and share its report.
    undo.enter_context(follower.standing_aside() if follower else attach_when_imported(has_torch))
    tests = Tests(choices)
    undo.callback(tests.leave_torch)
    config.pluginmanager.register(tests, TESTS)
    if not hasattr(config, "workerinput"):  # a worker of xdist's sends its findings with its tests' reports
        config.pluginmanager.register(Summary(choices, job), "gradsafe-summary")
