"""`pytest --gradsafe`: a checker for each test. See docs/guard.md.

Every run of pytest loads this module, in any project, so the rest is imported only once the flag is given.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from gradsafe_plugins.report.model import Report

TESTS = "gradsafe-tests"  # the name under which the part that checks tests is registered


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gradsafe").addoption
    purpose = "check each test for overwritten saved tensors and faults of order"
    add("--gradsafe", action="store_true", default=None, help=purpose)
    add("--no-gradsafe", dest="gradsafe", action="store_false", default=None, help="undo --gradsafe in addopts")
    add(
        "--gradsafe-fail-on",
        metavar="error|warning|never",
        help="the findings that fail a test (default: error; under warn, never)",
    )
    add("--gradsafe-report", metavar="FILE", help="write one JSON report for the whole run")
    add("--gradsafe-baseline", metavar="FILE", help="this report's findings are repaired, and fail no test")
    add(
        "--gradsafe-no-baseline",
        dest="gradsafe_baseline",
        action="store_const",
        const=False,
        help="use no baseline, as when making a new one",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gradsafe(enabled=True, fail_on='error', **settings): how `pytest --gradsafe` checks this test"
    )
    if config.getoption("gradsafe"):
        from gradsafe_plugins.integrations.pytest.start import start

        start(config)
    elif config.getoption("gradsafe") is None:
        # A gate that was asked for must not pass unchecked. Options in `addopts` may well wait for the flag.
        for word in map(str, config.invocation_params.args):
            if word.startswith("--gradsafe-"):
                raise pytest.UsageError(f"{word.partition('=')[0]} checks nothing without --gradsafe")


@pytest.fixture
def gradsafe_report(pytestconfig: pytest.Config) -> Report:
    """What gradsafe has found in this test so far. A test that is not being checked is skipped."""
    tests = pytestconfig.pluginmanager.get_plugin(TESTS)
    report: Report | None = tests and tests.report()
    if report is None:
        pytest.skip("gradsafe is not checking this test; it needs --gradsafe")
    return report
