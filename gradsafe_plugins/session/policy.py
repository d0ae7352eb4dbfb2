"""Asks the rules about each event, and decides what their alarms mean for the run."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from gradsafe_plugins.errors import IN_PLACE_ERROR
from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.report.debug_log import debug
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.rules import RULES
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, without_loss
from gradsafe_plugins.rules.stale_graph import StaleGraph
from gradsafe_plugins.rules.step_before_backward import StepBeforeBackward
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.window import Window
from gradsafe_plugins.source.places import line_of

_ANOMALY_ITERATIONS_IF_ENDLESS = 20
_OLDER_THREAD = "a training thread was started before gradsafe, so its first forward pass was not checked"
_NO_OPTIMIZER = "weights changed outside any torch.optim optimizer, so the order of those updates was not checked"


class Policy:
    """Each method raises GradSafeError if the settings or the fault demand a stop."""

    def __init__(self, loop: Loop, replicas: Replicas, reporter: Reporter, window: Window) -> None:
        self.wants_anomaly = False
        self._rules = [rule(loop, replicas) for rule in RULES]
        self._backward_rules = [rule for rule in self._rules if type(rule).after_backward is not Rule.after_backward]
        self._step_rules = [rule for rule in self._rules if type(rule).before_step is not Rule.before_step]
        self._loop = loop
        self._reporter = reporter
        self._window = window
        self._anomaly_since = 0  # iterations
        self._anomaly_until: int | None = None
        self._overruled: set[object] = set()  # the rules and lines that other findings explain better
        self._once_overruled: set[object] = set()  # such a finding is not made at exit either
        self._awaited: set[int] = set()  # ids of the findings for which anomaly mode is on

    def after_backward(self, backward: Backward, now: Moment) -> None:
        if self._loop.threads.began_unseen(backward, now.is_watching):
            self._reporter.note_blind_spot(_OLDER_THREAD)
        if now.reads_values and not self._loop.shards.is_in_use:
            self._loop.hand_updates.look(backward, is_sample=not now.is_watching)
            if self._loop.hand_updates.were_seen:
                self._reporter.note_blind_spot(_NO_OPTIMIZER)
        baseline = self._reporter.baseline
        if baseline is not None and baseline.lists(StepBeforeBackward.name):
            now = now._replace(policy="patch")  # the run may go on, and its steps will show whether a graph is stale
        for rule in self._rules if backward.failure else ():
            rule.after_failure(backward)
        alarms = [alarm for rule in self._backward_rules for alarm in rule.after_backward(backward, now)]
        if alarms:
            self._decide(alarms, backward.failure)

    def before_step(self, step: Step, now: Moment) -> bool:
        """Return whether the update may go ahead."""
        if step.optimizer.last_step is None:
            self._loop.hand_updates.note_first_step(step.optimizer)
        # After a stop that the program has caught, the order is no longer known, but a stale gradient is still wrong.
        rules = (rule for rule in self._step_rules if now.checks_order or isinstance(rule, StaleGraph))
        alarms = [alarm for rule in rules for alarm in rule.before_step(step, now)]
        return not alarms or not any(alarm.skips_step for alarm, _ in self._decide(alarms))

    def survey(self, backward: Backward) -> bool:
        """Return whether a rule wants to see the next backward too."""
        return sum(rule.survey(backward) for rule in self._rules) > 0

    def foresee_exit(self, now: Moment) -> list[Alarm]:
        """What would be found if the run ended now."""
        return [alarm for alarm in self._at_exit(now) if not self._reporter.ignores(alarm.rule.name, alarm.culprit)]

    def _at_exit(self, now: Moment) -> list[Alarm]:
        alarms = (alarm for rule in self._rules for alarm in rule.at_exit(now))
        return [alarm for alarm in alarms if (alarm.rule.name, line_of(alarm.culprit)) not in self._once_overruled]

    def at_exit(self, now: Moment) -> None:
        if not self._reporter.has_stopped:
            self._decide(self._at_exit(now._replace(reads_values=True)))

    def at_error(self, error: BaseException) -> None:
        """`error` has ended the run, and stays as it is."""
        for alarm in self._heard(alarm for rule in self._rules for alarm in rule.at_error(error)):
            finding, _ = self._reporter.record(alarm, self._window.iteration)
            if alarm.stops:
                finding.outcome = "stopped"

    def follow(self, iteration: int) -> None:
        """Update `wants_anomaly`."""
        if self._anomaly_until is None:
            return
        if iteration > self._anomaly_until:
            self.wants_anomaly, self._anomaly_until = False, None
            self._awaited.clear()
        elif not self.wants_anomaly:
            self.wants_anomaly, self._anomaly_since = True, iteration

    def _heard(self, alarms: Iterable[Alarm]) -> list[Alarm]:
        heard = [alarm for alarm in alarms if not self._reporter.silences(alarm)]
        if self._reporter.settings.on_violation == "warn":
            return [replace(alarm, stops=False, message=without_loss(alarm.message)) for alarm in heard]
        return heard

    def _decide(self, alarms: list[Alarm], failure: str = "") -> list[tuple[Alarm, Finding]]:
        """Record the alarms, and return those that count."""
        alarms = self._heard(alarms)
        for key in {(rule, line_of(culprit)) for alarm in alarms for rule, culprit in alarm.overrules}:
            self._reporter.withdraw(key)
            self._overruled.add(key)
            self._once_overruled.add(key)
        # A run that goes on would otherwise record and withdraw such a finding in each iteration.
        alarms = [alarm for alarm in alarms if (alarm.rule.name, line_of(alarm.culprit)) not in self._overruled]
        if self._reporter.settings.on_violation != "warn":
            self._overruled.clear()
        stopping: dict[int, Finding] = {}
        recorded = []
        for alarm in alarms:
            iteration = self._window.iteration if alarm.iteration is None else alarm.iteration
            finding, is_new = self._reporter.record(alarm, iteration)
            recorded.append((alarm, finding))
            if self._must_stop(alarm, finding, is_new):
                stopping[id(finding)] = finding
        if stopping:
            # Programs, and people searching their logs, know this fault by PyTorch's words.
            overwritten = any(read.write for alarm in alarms if alarm.backward for read in alarm.backward.reads)
            for finding in stopping.values():
                debug("stopped for %s: %s", finding.rule, finding.message)
            preface = failure or "gradsafe stopped the run" + (f": {IN_PLACE_ERROR}" if overwritten else "")
            raise self._reporter.stop(list(stopping.values()), preface)
        return recorded

    def _must_stop(self, alarm: Alarm, finding: Finding, is_new: bool) -> bool:
        settings, window = self._reporter.settings, self._window
        awaits_error = self._reporter.program_awaits_error
        is_awaited = alarm.stock_raises and awaits_error is not None and awaits_error(finding)
        if settings.on_violation == "warn":
            return False
        if is_awaited or alarm.stops:
            return True
        if finding.known:
            return False
        if alarm.severity != "error":
            return settings.strict and alarm.severity == "warning"
        if settings.on_violation != "anomaly":
            return settings.on_violation == "raise"
        if alarm.iteration is not None:
            return False  # it lies in the past, where anomaly mode cannot look
        if self.wants_anomaly and id(finding) in self._awaited:
            # A graph built before the switch has no traceback to show.
            return finding.forward_traceback is not None or window.iteration > self._anomaly_since + 1
        if is_new or not alarm.victims:
            self._awaited.add(id(finding))
            iterations = int(window.length) if settings.check_iters != "all" else _ANOMALY_ITERATIONS_IF_ENDLESS
            self._anomaly_until = window.iteration + iterations
            window.hold(iterations)
        return False
