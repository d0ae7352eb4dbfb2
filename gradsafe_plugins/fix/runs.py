"""The runs of one `gradsafe fix`: counted, and announced to the user."""

from __future__ import annotations

from typing import Callable

from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.trial import Outcome, Trial
from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.model import Finding


class CannotGoOn(Exception):
    """No further edit can be checked. The message says why."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output  # the end of the program's, if it failed


class Runs:
    """Runs trials until the allowance is used up."""

    def __init__(self, runner: Runner, allowed: int, tell: Callable[[str], None]) -> None:
        self._count, self._allowed = 0, allowed
        self.tell = tell
        self._runner = runner

    def run(self, purpose: str, trial: Trial) -> Outcome:
        if self._count == self._allowed:
            raise CannotGoOn(f"--max-runs allows only {phrases.counted(self._allowed, 'run')}")
        self._count += 1
        self.tell(f"run {self._count}: {purpose}")
        return self._runner.run(trial)


def name_of(finding: Finding) -> str:
    site = finding.culprit or next(iter(finding.victims), None)
    return f"the {finding.rule} finding" + (f" at {phrases.location(site)}" if site else "")
