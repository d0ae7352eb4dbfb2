"""The runs of one search: counted, and announced to the user."""

from __future__ import annotations

from typing import Callable

from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.trial import Outcome, Trial
from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.model import Finding


class NoProof(Exception):
    """No edit can be proved. The message says why."""


class Runs:
    """Runs trials until the allowance is used up."""

    def __init__(self, runner: Runner, allowed: int, tell: Callable[[str], None]) -> None:
        self.count = 0
        self.tell = tell
        self._runner = runner
        self._allowed = allowed

    @property
    def left(self) -> int:
        return self._allowed - self.count

    def run(self, purpose: str, trial: Trial) -> Outcome:
        if not self.left:
            raise NoProof(f"no edit was proven in {phrases.counted(self._allowed, 'run')}; --max-runs allows more")
        self.count += 1
        self.tell(f"run {self.count}: {purpose}")
        return self._runner.run(trial)


def name_of(finding: Finding) -> str:
    site = finding.culprit or next(iter(finding.victims), None)
    return f"the {finding.rule} finding" + (f" at {phrases.location(site)}" if site else "")
