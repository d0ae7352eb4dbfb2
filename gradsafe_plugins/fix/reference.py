"""This module runs the unedited program while the checker repairs it. search.py compares every edit with that run.

A checkpoint that recomputes from overwritten values cannot be repaired. The program then runs with checkpoints switched
off, and each edit runs both ways: without checkpoints everything must match, and with them the losses and gradients.
"""

from __future__ import annotations

from dataclasses import replace

from gradsafe_plugins.fix import comparison
from gradsafe_plugins.fix.candidates import EDITABLE_RULES, leaks, name_of, stale_leaks
from gradsafe_plugins.fix.containment import refusal_in
from gradsafe_plugins.fix.runner import CannotGoOn, Runs
from gradsafe_plugins.fix.trial import ESSENTIAL, LOSSES, Measurements, Outcome, StopPoint, Trial, only
from gradsafe_plugins.report.model import Finding


class Reference:
    """A Reference is the repaired run. After `look` and `record`, its `trial` is set up to check an edit against it."""

    def __init__(self, runs: Runs, trial: Trial) -> None:
        self.trial = trial
        self.findings: list[Finding] = []
        self.first = Outcome()  # the run that showed the findings, with any leaked gradient
        self.outcome = Outcome()  # the repaired run, without leaked gradient
        self.stopped: Finding | None = None  # a finding that cannot be repaired; the runs end just before it
        self.eager: Measurements | None = None  # what a compiled program computes with torch.compile off
        self._checkpointed = Outcome()  # the run with checkpoints on, which gradsafe stopped for a recomputation
        self._runs = runs

    @property
    def iterations(self) -> int:
        """Return the lower of two counts of iterations, since a trial counts each agent's backward as an iteration."""
        return min(self.first.iterations, self.first.report.checked.total_iterations or self.first.iterations)

    def look(self) -> None:
        """Run the program until its faults have shown."""
        purpose = "looking for faults"
        while purpose:
            self.first = self._runs.run(purpose, self.trial)
            self.findings = _joined(self.findings, self.first.report.findings)
            purpose = self._adapt_to(self.first)
        if self.trial.left_out:  # drop the stale-graph stop, which only the leaked gradient had caused
            self.findings = _joined(self._checkpointed.report.findings, self.first.report.findings) or self.findings
        self._require_success(self.first)
        if not self.first.stop_point.backwards:
            raise CannotGoOn("no backward ran in the program's own process, so nothing was checked", self.first.output)
        self.trial = replace(self.trial, stop_point=self.first.stop_point)
        if not self.trial.checkpoints:
            add_checkpointed(self.first, self._checkpointed)

    def _adapt_to(self, outcome: Outcome) -> str:
        """If another run would get further, change the trial and return that run's purpose."""
        trial, findings = self.trial, outcome.report.findings
        if stale := stale_leaks(outcome.facts, findings):
            more = {stack: optimizers | trial.left_out.get(stack, set()) for stack, optimizers in stale.items()}
            self.trial = replace(trial, left_out={**trial.left_out, **more})
            return "looking again, without the gradient that one backward leaves for another optimizer's next step"
        if stopped := next((finding for finding in findings if finding.outcome == "stopped"), None):
            if trial.checkpoints and stopped.rule in EDITABLE_RULES and "a checkpoint" in stopped.message:
                self.trial, self._checkpointed = replace(trial, checkpoints=False), outcome
                return "looking again, with checkpoints switched off"
            backwards = outcome.stop_point.backwards - 1
            if trial.stop_point or backwards < 1 or all(finding.outcome != "repaired" for finding in findings):
                raise CannotGoOn(f"gradsafe cannot repair {name_of(stopped)}, so no run shows the correct gradients")
            self.trial, self.stopped = replace(trial, stop_point=StopPoint(backwards)), stopped
            return "looking again, and stopping before the fault that gradsafe cannot repair"
        if outcome.failure and trial.is_strict and "use_deterministic_algorithms" in outcome.output:
            self.trial = replace(trial, is_strict=False)
            return "looking again, with nondeterministic kernels allowed"
        refusal = outcome.failure and refusal_in(outcome.output, outcome.error_names, trial.containment)
        if refusal and refusal.retry_with:
            self._runs.tell(f"    {refusal.message}")
            self.trial = replace(trial, containment=refusal.retry_with)
            is_same_way = refusal.retry_with.way == trial.containment.way
            return f"looking again, {'as with that option' if is_same_way else 'in a copy under Landlock'}"
        return ""

    def record(self, measures_deviations: bool) -> None:
        """Run the program again without its leaks, and make `trial` expect the results that two runs agree on."""
        leaking = leaks(self.first.facts, self.first.report.findings)
        unedited = replace(self.trial, left_out={**self.trial.left_out, **leaking})
        once = self._runs.run("the same without the leaked gradient", unedited) if leaking else self.first
        self._require_success(once)
        if all(digest.non_finite for sample in once.measured[LOSSES] for digest in sample if digest):
            raise CannotGoOn("every loss is NaN or infinite, so any edit would seem to match")
        repeat = replace(unedited, expected=only(ESSENTIAL, once.measured), sketches=measures_deviations)
        self.outcome = self._runs.run("the same again, to see whether its results repeat", repeat)
        if self.outcome.differs:
            raise CannotGoOn(
                f"two runs of the unedited program already differ ({self.outcome.failure}), so no edit can be checked. "
                "Seed every random number generator. If kernels are nondeterministic, try a small --check-iters"
            )
        self._require_success(self.outcome)
        self.trial = replace(unedited, expected=comparison.repeatable(once.measured, self.outcome.measured))
        if once.has_compiled:
            self._record_eagerly(replace(unedited, eager=True))

    def _record_eagerly(self, trial: Trial) -> None:
        """Run without torch.compile too, since it may get the unedited and the edited program wrong in the same way."""
        eager = self._runs.run("the unedited program with torch.compile off", trial)
        self._require_success(eager)
        if difference := comparison.compiled_difference(self.outcome.measured, eager.measured):
            raise CannotGoOn(
                f"the compiled and the eager run of the unedited program disagree ({difference}), so no edit can be "
                "checked. Half precision rounds differently when compiled: try float32, or TORCHDYNAMO_DISABLE=1"
            )
        kept = (series for series in self.trial.expected or () if series.kind != "variable")
        self.eager = {series: eager.measured[series] for series in kept if series in eager.measured}

    def _require_success(self, outcome: Outcome) -> None:
        if outcome.failure:
            refusal = refusal_in(outcome.output, outcome.error_names, self.trial.containment)
            reason = f"the unedited program failed: {outcome.failure}"
            raise CannotGoOn(f"{reason}. {refusal.message}" if refusal else reason, outcome.output)


def add_checkpointed(outcome: Outcome, checkpointed: Outcome) -> None:
    """Add to `outcome` the findings and the saved bytes of the same run with checkpoints on."""
    outcome.report.findings = _joined(outcome.report.findings, checkpointed.report.findings)
    outcome.saved_bytes = checkpointed.saved_bytes


def _joined(known: list[Finding], found: list[Finding]) -> list[Finding]:
    return known + [new for new in found if all(new.identity != old.identity for old in known)]
