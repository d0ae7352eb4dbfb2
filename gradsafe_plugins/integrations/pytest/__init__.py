"""This plugin is `pytest --gradsafe`, which gives each test a checker.

tests.py runs around each test, with the settings of choices.py and the checker of check.py, and summary.py ends the
run. Every run of pytest loads this module, in any project, so the rest is imported only once the flag is given.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from gradsafe_plugins.report.model import Report

_TESTS = "gradsafe-tests"  # the name under which the plugin of tests.py is registered


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gradsafe").addoption
    purpose = "check each test for overwritten saved tensors, and for backwards and steps in the wrong order"
    add("--gradsafe", action="store_true", default=None, help=purpose)
    add("--no-gradsafe", dest="gradsafe", action="store_false", default=None, help="undo --gradsafe in addopts")
    purpose = 'the findings that fail a test (default: error, or never if on_violation is "warn")'
    add("--gradsafe-fail-on", metavar="error|warning|never", help=purpose)
    add("--gradsafe-report", metavar="FILE", help="write one JSON report for the whole run")
    add("--gradsafe-baseline", metavar="FILE", help="an earlier report, whose findings fail no test")
    add("--gradsafe-no-baseline", dest="gradsafe_baseline", action="store_false", default=None, help="use no baseline")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gradsafe(enabled=True, fail_on='error', **settings): how `pytest --gradsafe` checks this test"
    )
    if config.getoption("gradsafe"):
        _start(config)
    elif config.getoption("gradsafe") is None:
        # A run that asks for checks must not pass without them. Options from `addopts` need no --gradsafe.
        for word in map(str, config.invocation_params.args):
            if word.startswith("--gradsafe-"):
                raise pytest.UsageError(f"{word.partition('=')[0]} checks nothing without --gradsafe")


def _start(config: pytest.Config) -> None:
    if not hasattr(pytest, "StashKey"):
        raise pytest.UsageError(f"--gradsafe needs pytest 7 or later, not {pytest.__version__}")
    from gradsafe_plugins.integrations.pytest import choices, summary, tests
    from gradsafe_plugins.integrations.unedited.frameworks import attach_when_imported
    from gradsafe_plugins.integrations.unedited.process import CheckedProcess

    process = CheckedProcess.current
    job = process.job if process else None
    try:
        chosen = choices.Choices(config, job)
    except ValueError as error:
        raise pytest.UsageError(f"--gradsafe: {error}") from None
    undo = ExitStack()
    config.add_cleanup(undo.close)
    # Under `gradsafe run` or `exec`, each test's checker would otherwise join the job's, and share its report.
    undo.enter_context(process.paused() if process else attach_when_imported(tests.has_torch))
    plugin = tests.Tests(chosen)
    undo.callback(plugin.leave_torch)
    config.pluginmanager.register(plugin, _TESTS)
    # An xdist worker sends its findings with its tests' reports, and `--setup-only` must not overwrite a report file.
    if not (hasattr(config, "workerinput") or config.getoption("setuponly", False)):
        config.pluginmanager.register(summary.Summary(chosen, job), "gradsafe-summary")


@pytest.fixture
def gradsafe_report(pytestconfig: pytest.Config) -> Report:
    """Return what gradsafe has found in this test so far. A test that is not being checked is skipped."""
    tests = pytestconfig.pluginmanager.get_plugin(_TESTS)
    report: Report | None = tests and tests.report()
    if report is None:
        pytest.skip("gradsafe is not checking this test; it needs --gradsafe")
    return report
