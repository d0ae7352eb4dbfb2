"""This module asks the rules about each event, and decides by the settings what their faults mean for the run."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from gradsafe_plugins.errors import IN_PLACE_ERROR
from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.console import debug
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.rules import RULES
from gradsafe_plugins.rules.overwrites import without_reason_to_stop
from gradsafe_plugins.rules.rule import Fault, Rule, RunState
from gradsafe_plugins.rules.stale_graph import StaleGraph
from gradsafe_plugins.rules.step_before_backward import StepBeforeBackward
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.window import Window
from gradsafe_plugins.source.places import line_of

_ANOMALY_ITERATIONS_IF_ENDLESS = 20  # how long anomaly mode stays on under check_iters="all"
_OLDER_THREAD = "a training thread was started before gradsafe, so its first forward pass was not checked"
_NO_OPTIMIZER = "weights changed outside any torch.optim optimizer, so the order of those updates was not checked"


class Policy:
    """This class gives faults to the reporter, and raises GradSafeError if the settings or a fault demand a stop."""

    def __init__(self, loop: Loop, replicas: Replicas, reporter: Reporter, window: Window) -> None:
        self.wants_anomaly = False
        self._rules = [rule(loop, replicas) for rule in RULES]
        self._backward_rules = [rule for rule in self._rules if type(rule).after_backward is not Rule.after_backward]
        self._step_rules = [rule for rule in self._rules if type(rule).before_step is not Rule.before_step]
        self._loop = loop
        self._reporter = reporter
        self._window = window
        self._anomaly_since = 0  # the iteration in which anomaly mode was switched on
        self._anomaly_until: int | None = None
        self._overruled: set[object] = set()  # the rule and the line of each fault that another finding explains better
        self._once_overruled: set[object] = set()  # the same, but never cleared, so that they are not reported at exit
        self._awaited: set[int] = set()  # ids of the findings for which anomaly mode is on

    def after_backward(self, backward: Backward, now: RunState) -> None:
        if self._loop.threads.began_unseen(backward, now.checks_fully):
            self._reporter.note_blind_spot(_OLDER_THREAD)
        if now.reads_values and not self._loop.shards.is_in_use:
            self._loop.hand_updates.look(backward, is_sample=not now.checks_fully)
            if self._loop.hand_updates.were_seen:
                self._reporter.note_blind_spot(_NO_OPTIMIZER)
        baseline = self._reporter.settings.baseline
        if isinstance(baseline, Baseline) and baseline.lists(StepBeforeBackward.name):
            now = now._replace(on_violation="patch")  # the run may go on, and its steps will show a stale graph
        for rule in self._rules if backward.failure else ():
            rule.after_failed_backward(backward)
        faults = [fault for rule in self._backward_rules for fault in rule.after_backward(backward, now) or ()]
        if faults:
            self._decide(faults, backward.failure)

    def before_step(self, step: Step, now: RunState) -> bool:
        """Return whether the update may go ahead."""
        if step.optimizer.last_step is None:
            self._loop.hand_updates.note_first_step(step.optimizer)
        # After a stop that the program has caught, the order is no longer known, but a stale gradient is still wrong.
        rules = (rule for rule in self._step_rules if now.checks_order or isinstance(rule, StaleGraph))
        faults = [fault for rule in rules for fault in rule.before_step(step, now) or ()]
        return not faults or not any(fault.skips_step for fault in self._decide(faults))

    def survey(self, backward: Backward) -> bool:
        """Show the rules a backward after the window, and return whether one wants to see the next backward too."""
        return sum(rule.after_sampled_backward(backward) for rule in self._rules) > 0

    def give_hints(self, now: RunState) -> None:
        """Print a hint for each fault that would be reported if the run ended now."""
        for fault in self._at_exit(now):
            if fault.hint and not self._reporter.ignores(fault.rule.name, fault.culprit):
                hint = fault.hint
                for role, info in fault.optimizers.items():
                    hint = hint.replace(f"{{{role}}}", self._reporter.names.optimizer(info))
                self._reporter.output.note(f"gradsafe: {hint}")

    def _at_exit(self, now: RunState) -> list[Fault]:
        faults = (fault for rule in self._rules for fault in rule.at_exit(now))
        return [fault for fault in faults if (fault.rule.name, line_of(fault.culprit)) not in self._once_overruled]

    def at_exit(self, now: RunState) -> None:
        if not self._reporter.has_stopped:
            self._decide(self._at_exit(now._replace(reads_values=True)))

    def at_error(self, error: BaseException) -> None:
        """Have the rules explain the exception that has ended the run. The exception stays as it is."""
        for fault in self._without_ignored(fault for rule in self._rules for fault in rule.at_error(error)):
            finding, _ = self._reporter.record(fault, self._window.iteration)
            if fault.stops:
                finding.outcome = "stopped"

    def update_anomaly_mode(self, iteration: int) -> None:
        """Update `wants_anomaly`, which the controller reads for its plan."""
        if self._anomaly_until is None:
            return
        if iteration > self._anomaly_until:
            self.wants_anomaly, self._anomaly_until = False, None
            self._awaited.clear()
        elif not self.wants_anomaly:
            self.wants_anomaly, self._anomaly_since = True, iteration

    def _without_ignored(self, faults: Iterable[Fault]) -> list[Fault]:
        """Drop the faults that the user ignores, noting a blind spot for each. Under "warn", no other fault stops."""
        kept = []
        for fault in faults:
            if not self._reporter.ignores(fault.rule.name, fault.culprit):
                kept.append(fault)
            elif fault.severity != "note":
                self._reporter.note_blind_spot(f"{fault.rule.name} occurred, and was ignored")
        if self._reporter.settings.on_violation == "warn":
            return [replace(fault, stops=False, message=without_reason_to_stop(fault.message)) for fault in kept]
        return kept

    def _decide(self, faults: list[Fault], failure: str = "") -> list[Fault]:
        """Report the faults, and stop the run if one demands it. Otherwise return those not ignored or overruled."""
        faults = self._without_ignored(faults)
        for key in {(rule, line_of(culprit)) for fault in faults for rule, culprit in fault.overrules}:
            self._reporter.withdraw(key)
            self._overruled.add(key)
            self._once_overruled.add(key)
        # A run that goes on would otherwise record and withdraw such a finding in each iteration.
        faults = [fault for fault in faults if (fault.rule.name, line_of(fault.culprit)) not in self._overruled]
        if self._reporter.settings.on_violation != "warn":
            self._overruled.clear()
        stopping: dict[int, Finding] = {}
        for fault in faults:
            iteration = self._window.iteration if fault.iteration is None else fault.iteration
            finding, is_new = self._reporter.record(fault, iteration)
            if self._must_stop(fault, finding, is_new):
                stopping[id(finding)] = finding
        if stopping:
            # Programs, and people searching their logs, know this fault by PyTorch's words.
            overwritten = any(read.write for fault in faults if fault.backward for read in fault.backward.reads)
            for finding in stopping.values():
                debug("stopped for %s: %s", finding.rule, finding.message)
            preface = failure or "gradsafe stopped the run" + (f": {IN_PLACE_ERROR}" if overwritten else "")
            raise self._reporter.stop(list(stopping.values()), preface)
        return faults

    def _must_stop(self, fault: Fault, finding: Finding, is_new: bool) -> bool:
        """Return whether this fault stops the run. Under "anomaly", first ask for anomaly mode, and stop later."""
        settings, window = self._reporter.settings, self._window
        awaits_error = self._reporter.program_awaits_error
        is_awaited = fault.stock_raises and awaits_error is not None and awaits_error(finding)
        if settings.on_violation == "warn":
            return False
        if is_awaited or fault.stops:
            return True
        if finding.known:
            return False
        if fault.severity != "error":
            return settings.strict and fault.severity == "warning"
        if settings.on_violation != "anomaly":
            return settings.on_violation == "raise"
        if fault.iteration is not None:
            return False  # it lies in the past, where anomaly mode cannot look
        if self.wants_anomaly and id(finding) in self._awaited:
            # A graph built before the switch has no traceback to show.
            return finding.forward_traceback is not None or window.iteration > self._anomaly_since + 1
        if is_new or not fault.victims:
            self._awaited.add(id(finding))
            iterations = int(window.length) if settings.check_iters != "all" else _ANOMALY_ITERATIONS_IF_ENDLESS
            self._anomaly_until = window.iteration + iterations
            window.hold(iterations)
        return False
