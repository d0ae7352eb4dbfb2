"""Fails CI on a test that was skipped with no excuse. Each pytest adds to one log, and this script judges it."""

import json
import os
import re
import sys

LOG = "GRADSAFE_TEST_LOG"

# There is one more excuse: the test ran in another of CI's environments, with other versions or another device.
EXCUSES = {
    "sees no CUDA device": "CI has no GPU. `make test-cuda` runs these.",
    "Lightning 2 has no optimizer_idx": "CI has Lightning 1 only under its other name, pytorch_lightning.",
    "needs the tracker": "CI leaves out these ten large packages, as docs/versions.md says.",
    "this kernel cannot contain|needs Landlock|needs namespaces|needs a C\\+\\+ compiler and both ways": (
        "A container or an old kernel may forbid namespaces or Landlock, and each is tested where it is allowed."
    ),
}
# The main environment installs every framework, so there even a run elsewhere does not excuse a missing one.
MAIN_ENVIRONMENT, MISSING = ".venv", "could not import|is not installed|no C\\+\\+ compiler"


def pytest_runtest_logreport(report):
    if report.when == "call" or report.skipped:
        record(report)


def pytest_collectreport(report):
    if report.skipped:
        record(report)


def record(report):
    """Note a test's or a file's outcome. Under xdist, the controller hears of those of its workers."""
    if os.environ.get(LOG) and "PYTEST_XDIST_WORKER" not in os.environ:
        reason = report.longrepr[2] if report.skipped and isinstance(report.longrepr, tuple) else None
        with open(os.environ[LOG], "a", encoding="utf-8") as log:
            print(json.dumps([os.path.basename(sys.prefix), report.nodeid, reason]), file=log)


def unexcused(outcomes):
    """Each outcome is an environment, a test or a file, and the reason for which it was skipped, if it was."""
    ran = {name for _, test, reason in outcomes if reason is None for name in (test, test.partition("::")[0])}
    listed = {test for _, test, reason in outcomes if reason and any(re.search(excuse, reason) for excuse in EXCUSES)}
    return sorted(
        {
            f"{test}: {reason}"
            for environment, test, reason in outcomes
            if reason is not None and test not in listed
            if test not in ran or (environment == MAIN_ENVIRONMENT and re.search(MISSING, reason))
        }
    )


if __name__ == "__main__":
    with open(os.environ[LOG], encoding="utf-8") as log:
        failures = unexcused([json.loads(line) for line in log])
    if failures:
        sys.exit("\n".join(["These tests were skipped, and tests/skips.py has no excuse for that:", *failures]))
