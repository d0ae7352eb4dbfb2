"""Moves a run from phase to phase: watching, then patched or idle, then watching again when the loop changes."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.compilers import is_jit_tracing
from gradsafe_plugins._torch.self_test import Capabilities
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Backward, Read
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.report.model import MAX_VICTIMS
from gradsafe_plugins.rules.rule import RunState
from gradsafe_plugins.saved.engine import Engine
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.session.carriers import Carriers
from gradsafe_plugins.session.plan import Phase, Plan
from gradsafe_plugins.session.policy import Policy
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.switchboard import Switchboard
from gradsafe_plugins.session.window import FREE_REOPENINGS, Window
from gradsafe_plugins.source.places import NOWHERE, module_of, outside_modules

_SEARCHES_PER_CULPRIT = 2


class Course:
    """Knows where the run stands, and keeps the switchboard at the plan for it."""

    def __init__(
        self,
        loop: Loop,
        window: Window,
        policy: Policy,
        reporter: Reporter,
        can: Capabilities,
        install_events: Callable[[Replacements], None],
    ) -> None:
        self.lock = threading.RLock()  # for programs that train on several threads
        self.engine = Engine(
            loop,
            lambda: reporter.settings.max_copy_mb,
            lambda: reporter.settings.on_violation != "warn",
            can,
            self._on_forward,
            reporter.note_blind_spot,
            self._on_unrepairable,
        )
        self.switchboard = Switchboard(loop, self.engine, install_events)
        self.carriers = Carriers(loop.origins)
        self.can = can
        self.plan, self.phase = Plan(), Phase.OFF  # attributes, since every event reads them several times
        self.rests = False  # only the counters run
        self.rested_until = 0  # the serial of the event at which that last ended
        self.settled_at = -1  # an iteration
        self._loop = loop
        self._window = window
        self._policy = policy
        self._reporter = reporter
        self._running = False
        self._saw_forward = False
        self._has_repaired = False
        self._allows_hooks = True  # False under compiled autograd
        self._searches: Counter[object] = Counter()  # by culprit: windows that were opened to find its victims
        self._sampled: dict[object, set[int]] = {}  # by culprit: the ids of the modules that have written

    def run_state(self, scaled: bool = False) -> RunState:
        window, plan = self._window, self.plan
        checks_order = plan.gradients and not self._reporter.has_stopped
        policy = self._reporter.settings.on_violation
        counts = window.iteration, window.accumulation_start, window.updates
        is_watching = checks_order and plan.phase is Phase.WATCHING
        serial, reads_values = window.accumulation_serial, checks_order and plan.checksums
        return RunState(checks_order, policy, plan.anomaly, *counts, scaled, serial, is_watching, reads_values)

    def start(self) -> None:
        self._running = True
        self._replan()
        self.new_event()
        self.settle()

    def stop(self) -> None:
        """This takes no lock, since a forked child calls it too."""
        self._running, self.rests, self.plan, self.phase = False, False, Plan(), Phase.OFF
        self.switchboard.apply(self.plan)
        self.engine.saves.expect_tracing()  # a graph may outlive the checker
        self.engine.numpy_writes.stop()
        self.engine.pack_hook.expect_forward()  # a thread that still has our hooks drops them at its next save
        self.engine.callbacks.log.sweep(None)

    def new_event(self) -> int:
        """Number an event. The first save after it marks the start of a forward."""
        self.engine.pack_hook.after_event()
        return self.engine.saves.new_event()

    def _on_forward(self) -> bool:
        if not self.plan.hooks:
            HOOK_STACK.sync()
            return False
        if is_jit_tracing():
            return False  # wrapping halfway would make the trace differ from its check
        self.arm()
        running = self._loop.running
        if running.current() is None:
            is_beside = (running.backwards or running.stepping) and not running.thread.trains
            if is_beside and not self._loop.gradients.has_optimizer(threading.get_ident()):
                HOOK_STACK.leave_thread()
                return False
            self._reporter.timeline.add("forward", outside_modules(), self.engine.saves.serial)
            self.carriers.look_if_expected()
        return True

    def _on_unrepairable(self, reads: list[Read]) -> None:
        """The compiler has found that a backward would make these reads, and cannot build it."""
        with our_code(), self.lock:
            backward = Backward(None, self.new_event(), self._window.iteration, reads=reads)
            self._policy.after_backward(backward, self.run_state())

    def arm(self) -> None:
        """The program has begun to train."""
        if not self._saw_forward:
            with self.lock:
                self._saw_forward = True
                self._replan()

    def step_aside(self) -> None:
        """Take our hooks off for the rest of the run."""
        self._allows_hooks = False
        self._replan()

    def note_repairs(self, repaired: list[Read]) -> None:
        """After the window a record has only its innermost frame. If that is torch's, a window finds the user's."""
        if not self._has_repaired and self.engine.saves.may_repair():
            self._has_repaired = True
            self._replan()
        culprits = {read.culprit for read in repaired}
        # One line may call many layers. The sample checks a new writer's values, and finds its victim's module.
        writers = {(read.culprit, id(module_of(read.write.place or NOWHERE))) for read in repaired if read.write}
        for culprit, module in writers:
            known = self._sampled.setdefault(culprit, set())
            if module not in known and len(known) < MAX_VICTIMS:  # a layer that is made for each call is always new
                known.add(module)
                self._window.sample_next()
        placed = {read.culprit for read in repaired if read.place[0]}
        self._searches.update(dict.fromkeys(placed, _SEARCHES_PER_CULPRIT))
        unplaced = [culprit for culprit in culprits if self._searches[culprit] < _SEARCHES_PER_CULPRIT]
        if unplaced and not self._window.open and self._open_window():
            self._searches.update(unplaced)

    def reopen(self) -> bool:
        if self._window.open or self._open_window():
            return True
        self._reporter.note_blind_spot(
            f"the training loop changed more than {FREE_REOPENINGS} times (a new optimizer, a new line that calls "
            "backward or step, or other trainable parameters), and some later changes were not fully checked"
        )
        return False

    def _open_window(self) -> bool:
        if not self._window.reopen():
            return False
        self._saw_forward = True
        self._replan()
        self.new_event()
        return True

    def restart(self) -> None:
        """A full window from now, for a new training run inside this one."""
        was_open = self._window.open
        self._window.restart()
        if not was_open:
            self._saw_forward = self.plan.writes
            self._replan()
            self.new_event()

    def settle(self, after_event: bool = False) -> None:
        """Change phase if it is time. Not inside a backward: the engine would undo a change of thread state."""
        window = self._window
        if self._loop.running.backwards or not self._running:
            return
        self.settled_at = window.iteration
        self._policy.follow(window.iteration)
        self.engine.write_wrappers.follow_imports()
        self.engine.kernel_wrappers.follow_imports()
        if not window.open and window.toggles_sampling(after_event):
            self._replan()
        if not window.open and self.plan.anomaly == self._policy.wants_anomaly:
            return
        closes = window.open and window.is_over(after_event)
        closes = closes and not (window.may_wait() and self._loop.gradients.awaits_a_step())
        if closes:
            window.close()
            self.engine.numpy_writes.stop()
        if closes or self.plan.anomaly != self._policy.wants_anomaly:
            self._replan()
        if closes:
            self._on_window_closed()
        elif window.open:
            names_at_once = self._reporter.settings.on_violation != "patch" and window.iteration < 1
            self.engine.numpy_writes.suspect_all(names_at_once)

    def _plan(self) -> Plan:
        can, watches = self.can, self._window.open
        checks = watches or self._reporter.settings.always_on or self._has_repaired
        # Writes are wrapped at the first forward, so that what the program imports meets an untouched torch.
        writes = can.order and checks and self._saw_forward
        reads_values = watches or (checks and self._window.is_sampling)
        return Plan(
            Phase.WATCHING if watches else Phase.PATCHED if self._has_repaired else Phase.IDLE,
            events=can.order,
            hook_stack=can.repair,
            hooks=can.repair and checks and self._allows_hooks,
            writes=writes,
            gradients=can.order and checks,
            details=can.repair and reads_values,
            checksums=reads_values,
            recomputations=reads_values or self._has_repaired,
            functional_out=writes and (watches or self._has_repaired),
            anomaly=self._policy.wants_anomaly,
            ddp_wrappers=can.reductions,
            reductions=can.reductions and watches,
            clips=can.clips,
        )

    def _replan(self) -> None:
        plan = self._plan() if self._running else Plan()
        if plan != self.plan:
            self.plan, self.phase = plan, plan.phase
            if self.rests:
                self.rested_until = self.engine.saves.new_event()
            self.rests = plan.phase is Phase.IDLE and not (plan.anomaly or plan.gradients)
            self.switchboard.apply(plan)

    def _on_window_closed(self) -> None:
        self._reporter.tell_pending(self._window.iteration)
        if not self._window.reopenings:
            self._reporter.tell_summary()
            for fault in self._policy.foresee_exit(self.run_state()):
                self._reporter.hint(fault)
