"""Decides when the first run has seen enough. Later runs stop at the same backward."""

from __future__ import annotations

import time
from typing import Sequence

from gradsafe_plugins.fix.trial import Extent, Stack, Trial, stack_of
from gradsafe_plugins.report.model import Finding

# How long a run waits for a fault that starts late, or for an update under accumulation.
_PATIENCE_ITERATIONS = 1000
_ITERATIONS_AFTER_FINDING = 3


class Horizon:
    """Decides when a trial has run far enough."""

    def __init__(self, trial: Trial) -> None:
        self.iterations = 0  # complete ones; an iteration ends when a place calls backward again
        self.extent = Extent()
        self._trial = trial
        self._seen: set[Stack] = set()
        self._findings = 0
        self._found_at = 0
        self.updates_since_finding = 0
        self._postponed = 0
        self._started = time.monotonic()

    @property
    def in_last_iteration(self) -> bool:
        start = (self._trial.extent or self.extent).last_iteration_from
        return start is not None and self.extent.backwards > start

    def admits(self, backward: Stack, findings: Sequence[Finding], optimizers: int) -> bool:
        """Count a backward, unless the run should stop before it."""
        if len(findings) != self._findings:
            self._findings, self._found_at, self.updates_since_finding = len(findings), self.iterations, 0
            self.extent.last_iteration_from = None
        is_new_iteration = self._starts_iteration(backward, findings)
        self.iterations += is_new_iteration
        if self._trial.extent is not None:
            if self.extent.backwards == self._trial.extent.backwards:
                return False
        elif is_new_iteration and self.in_last_iteration:
            return False
        elif is_new_iteration and self._is_enough(self.iterations + 1, optimizers):
            self.extent.last_iteration_from = self.extent.backwards
        self.extent.backwards += 1
        return True

    def _starts_iteration(self, backward: Stack, findings: Sequence[Finding]) -> bool:
        if backward not in self._seen:
            self._seen.add(backward)
            return False
        if self._postponed < 2 and any(_is_needed_by(finding, backward) for finding in findings):
            # An edit may move a step past this backward, so the runs would not be at the same point.
            self._postponed += 1
            return False
        self._seen, self._postponed = {backward}, 0
        return True

    def _is_enough(self, iterations: int, optimizers: int) -> bool:
        if time.monotonic() - self._started > self._trial.seconds / 2:  # better a shorter comparison than a killed run
            return True
        if iterations < self._trial.iterations:
            return False
        waited = iterations - self._found_at
        is_impatient = waited >= _PATIENCE_ITERATIONS
        if not self._findings:
            return is_impatient or not self._trial.waits_for_finding
        has_updated = self.updates_since_finding >= 2 * min(optimizers, 2)
        return waited >= _ITERATIONS_AFTER_FINDING and (has_updated or is_impatient)


def _is_needed_by(finding: Finding, backward: Stack) -> bool:
    site = finding.backward
    return finding.rule == "step-before-backward" and site is not None and stack_of(site.stack) == backward
