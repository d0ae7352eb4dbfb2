"""The state of one checked run, shared by the handlers of backward and step."""

from __future__ import annotations

import threading
from typing import Sequence

import torch

from gradsafe_plugins.lifecycle.instruments import Instruments
from gradsafe_plugins.lifecycle.reporter import Reporter
from gradsafe_plugins.lifecycle.window import FREE_REOPENINGS, Window
from gradsafe_plugins.observe.compilers import has_compiled_code
from gradsafe_plugins.observe.events import Backward, Read, Write, next_serial
from gradsafe_plugins.observe.saves import Saved
from gradsafe_plugins.observe.sites import outside_modules
from gradsafe_plugins.repair.anomaly import AnomalyMode
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.rules import saved_tensor_mutated, step_before_backward
from gradsafe_plugins.rules.alarm import Alarm
from gradsafe_plugins.rules.gradient_leak import GradientLeak
from gradsafe_plugins.rules.optimizer_never_steps import OptimizerNeverSteps
from gradsafe_plugins.settings import Settings

_ANOMALY_ITERATIONS_IF_ENDLESS = 20


class Monitor:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.window = Window(lambda: self.settings)
        self.instruments = Instruments(lambda: self.settings.max_copy_mb, self.reporter.note_blind_spot)
        self.instruments.saves.is_ignored = self.is_ignored
        self.instruments.saves.count = reporter.report.checked.saved_tensors
        self.anomaly = AnomalyMode()
        self.leaks = GradientLeak(self.instruments.gradients)
        self.never_steps = OptimizerNeverSteps()
        self.last_backward: Backward | None = None
        self.non_finite_source: Read | None = None
        self.patch_grew = False
        self.last_step_serial = 0
        self.graph_outlived_step = False
        self.saw_stale_gradient = False
        self._counted_iteration: int | None = None
        self._first_save = threading.RLock()
        self._awaited: set[int] = set()  # ids of the findings for which anomaly mode is on

    @property
    def settings(self) -> Settings:
        return self.reporter.settings

    @property
    def watching(self) -> bool:
        return self.instruments.phase == "watching"

    @property
    def at_rest(self) -> bool:
        """Nothing is checked, and nothing is left to do or to tell."""
        instruments = self.instruments
        return instruments.phase == "idle" and not (
            instruments.gradients.tracking or self.anomaly.on or self.reporter.untold
        )

    def new_event(self) -> int:
        """Number an event. The first save after it marks the start of a forward."""
        saves = self.instruments.saves
        if saves.interrupted:
            saves.interrupted = False
            raise KeyboardInterrupt
        saves.serial = next_serial()
        saves.on_first_save = self._on_forward if self.instruments.phase == "watching" else None
        return saves.serial

    def _on_forward(self, saved: Saved) -> None:
        if torch._C._get_tracing_state():
            return  # wrapping halfway would make the trace differ from its check
        saves = self.instruments.saves
        with self._first_save:  # DataParallel's other threads wait here until every write is tapped
            if saves.on_first_save is None:
                return
            self.instruments.arm()
            saves.on_first_save = None
        if self.instruments.current_backward() is None:
            self.reporter.timeline.add("forward", outside_modules(), saved.serial)

    def count_backward(self) -> None:
        checked = self.reporter.report.checked
        checked.backwards += 1
        checked.saved_tensors = self.instruments.saves.count
        if self._counted_iteration != self.window.iteration:
            self._counted_iteration = self.window.iteration
            checked.iterations += 1

    def is_ignored(self, write: Write) -> bool:
        rule = saved_tensor_mutated.RULE if write.step is None else step_before_backward.RULE
        return self.reporter.ignores(rule, write.place)

    def judge(self, alarms: Sequence[Alarm], preface: str = "") -> None:
        """Record the alarms, and raise if the policy or the fault demands it."""
        stopping: list[Finding] = []
        for alarm in alarms:
            is_new = not self.reporter.knows(alarm)
            finding = self.reporter.record(alarm, self.window.iteration)
            if finding is None or any(finding is other for other in stopping):
                continue
            if self._must_stop(alarm, finding, is_new):
                stopping.append(finding)
        if stopping:
            raise self.reporter.stop(stopping, preface)

    def _must_stop(self, alarm: Alarm, finding: Finding, is_new: bool) -> bool:
        policy = self.settings.on_violation
        if alarm.stops:
            return True
        if not alarm.is_error:
            return self.settings.strict
        if policy != "anomaly":
            return policy == "raise"
        if self.anomaly.on and id(finding) in self._awaited:
            # A graph built before the switch has no traceback to show.
            return finding.forward_traceback is not None or self.window.iteration > self.anomaly.since + 1
        if is_new or not alarm.victims:
            self._awaited.add(id(finding))
            length = self.window.length
            iterations = int(length) if self.settings.check_iters != "all" else _ANOMALY_ITERATIONS_IF_ENDLESS
            self.anomaly.wanted_until = self.window.iteration + iterations
            self.window.hold(iterations)
        return False

    def reopen(self) -> bool:
        if self.window.open:
            return True
        if not self.window.reopen():
            self.reporter.note_blind_spot(
                f"the loop changed shape more than {FREE_REOPENINGS} times, and some of its shapes were not watched"
            )
            return False
        self.instruments.watch()
        self.instruments.arm()
        self.new_event()
        return True

    def restart(self) -> None:
        """A full window from now, for a new training run inside this one."""
        if not self.window.open:
            self.instruments.watch()
            self.new_event()
        self.window.restart()

    def settle(self, after_event: bool = False) -> None:
        """Change phase if it is time. Not inside a backward: the engine would undo a change of thread state."""
        instruments, window = self.instruments, self.window
        if instruments.running or instruments.phase == "off":
            return
        if self.anomaly.follow(window.iteration):
            self._awaited.clear()
        is_over = window.open and window.is_over(after_event)
        if is_over and not (window.may_wait() and instruments.gradients.awaits_a_step()):
            window.close()
            instruments.rest()
            instruments.saves.on_first_save = None
            self._on_window_closed()
        elif window.open:
            if window.iteration > window.opened_at:
                instruments.adoption.release()
            instruments.numpy_writes.suspect_all = self.settings.on_violation != "patch" and window.iteration < 1
            instruments.follow_imports()
        elif self.patch_grew:
            instruments.rest()
        self.patch_grew = False

    def _on_window_closed(self) -> None:
        self.reporter.tell_pending(self.window.iteration)
        if self.window.reopenings:
            return
        self._tell_summary()
        for alarm in self._unstepped():
            if not self.reporter.ignores(alarm.rule, alarm.culprit):
                name = self.reporter.names.optimizer(alarm.optimizers["stepped"])
                self.reporter.output.note(f"gradsafe: {name} gets gradient but has not stepped yet")

    def _unstepped(self) -> list[Alarm]:
        return self.never_steps.check(self._counted_iteration or 0, self.window.updates)

    def _tell_summary(self) -> None:
        if has_compiled_code():
            self.reporter.note_blind_spot("writes inside torch.compile regions and CUDA graphs pass no tap")
        self.reporter.tell_summary()

    def finish(self, completed: bool) -> None:
        """Give the last verdicts, once torch is as it was."""
        try:
            if completed:
                self.judge(self._unstepped())
        finally:
            self.reporter.tell_pending()
            self._tell_summary()
            self.reporter.output.save(self.reporter.report)
