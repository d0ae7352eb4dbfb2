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
        self.left = self._allowed = allowed
        self.tell = tell
        self._runner = runner

    def run(self, purpose: str, trial: Trial) -> Outcome:
        if not self.left:
            raise CannotGoOn(
                f"the limit of {phrases.counted(self._allowed, 'run')} was reached; --max-runs allows more"
            )
        self.left -= 1
        self.tell(f"run {self._allowed - self.left}: {purpose}")
        return self._runner.run(trial)


def name_of(finding: Finding) -> str:
    site = finding.culprit or next(iter(finding.victims), None)
    return f"the {finding.rule} finding" + (f" at {phrases.location(site)}" if site else "")
