"""Moves a run from phase to phase: watching, then patched or idle, then watching again when the loop changes."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Callable

from gradsafe_plugins._torch.compilers import is_jit_tracing
from gradsafe_plugins._torch.self_test import Capabilities
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.ledger.events import Backward, Read
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.places import outside_modules
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.rules.rule import Moment
from gradsafe_plugins.session.carriers import Carriers
from gradsafe_plugins.session.lasting import LastingPatch
from gradsafe_plugins.session.plan import Phase, Plan, Situation, plan_for
from gradsafe_plugins.session.policy import Policy
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.switchboard import Switchboard
from gradsafe_plugins.session.window import FREE_REOPENINGS, Window

_SEARCHES_PER_CULPRIT = 2


class Course:
    """Knows the situation, and keeps the switchboard at the plan for it."""

    def __init__(
        self,
        ledger: Ledger,
        window: Window,
        policy: Policy,
        reporter: Reporter,
        can: Capabilities,
        install_sentinel: Callable[[Replacements], None],
    ) -> None:
        self.lock = threading.RLock()  # for programs that train on several threads
        self.taps = Switchboard(
            ledger,
            can,
            install_sentinel,
            self._on_forward,
            self._on_side_door,
            self._on_thread,
            reporter.note_blind_spot,
            self._on_unrepairable,
        )
        self.adoption = self.taps.adoption
        self.carriers = Carriers(ledger.origins)
        self.can = can
        self.plan, self.phase = Plan(), Phase.OFF  # attributes, since every event reads them several times
        self.rests = False  # nothing is known to be at fault, and nothing is followed
        self.settled_at = -1  # an iteration
        self._ledger = ledger
        self._window = window
        self._policy = policy
        self._reporter = reporter
        self._lasting = LastingPatch()
        self._running = False
        self._saw_forward = False
        self._has_side_doors = False
        self._writes_through_aliases = False
        self._follows_gradients = False
        self._searches: Counter[object] = Counter()  # by culprit: windows that were opened to find its victims

    def moment(self, scaled: bool = False) -> Moment:
        window, plan = self._window, self.plan
        checks_order = plan.phase is Phase.WATCHING and not self._reporter.has_stopped
        policy = self._reporter.settings.on_violation
        counts = window.iteration, window.accumulation_start, window.updates
        return Moment(checks_order, policy, plan.anomaly, *counts, scaled, window.accumulation_serial)

    def start(self) -> None:
        self._running = True
        self._replan()
        self.new_event()
        self.settle()

    def stop(self) -> None:
        """Takes no lock: a forked child calls it too."""
        self._running, self.rests, self.plan, self.phase = False, False, Plan(), Phase.OFF
        self.taps.remove_all()
        self.taps.saves.expect_forward(True)  # a thread that still has our hooks takes them off at its next save
        self.adoption.release()
        self._ledger.history.clear()

    def new_event(self) -> int:
        """Number an event. The first save after it marks the start of a forward."""
        self.taps.saves.after_event(expects_forward=self._window.open or not self._running)
        return self._ledger.saves.new_event()

    def _on_forward(self) -> bool:
        if not self._running:
            self.taps.hooks.sync()
            return False
        if is_jit_tracing():
            return False  # wrapping halfway would make the trace differ from its check
        self.arm()
        if self._ledger.running.current() is None:
            self._reporter.timeline.add("forward", outside_modules(), self._ledger.saves.serial)
            self.carriers.look_if_expected()
        return True

    def _on_side_door(self) -> None:
        if not self._has_side_doors:
            with self.lock:
                self._has_side_doors = True
                if self.plan.operations is not None:
                    self._replan()

    def _on_thread(self) -> None:
        if not self._saw_forward:
            with self.lock:
                self._replan()

    def _on_unrepairable(self, reads: list[Read]) -> None:
        """The compiler has found that a backward would make these reads, and cannot build it."""
        with our_code(), self.lock:
            backward = Backward(None, self.new_event(), self._window.iteration, reads=reads)
            self._policy.after_backward(backward, self.moment())

    def note_write_through_alias(self) -> None:
        if self._has_side_doors and not self._writes_through_aliases:
            self._writes_through_aliases = True
            self._replan()

    def arm(self) -> None:
        """The program has begun to train."""
        if not self._saw_forward:
            with self.lock:
                self._saw_forward = True
                self._replan()

    def follow_gradients(self) -> None:
        """From now on, so that no step applies the gradient of a stale graph that the tripwire has repaired."""
        if not self._follows_gradients:
            self._follows_gradients = True
            self._replan()

    def look_for_victims(self, tripped: list[Read]) -> None:
        """The tripwire knows only their nodes. A fault too rare for a window to meet is left to it."""
        culprits = {read.culprit for read in tripped if self._searches[read.culprit] < _SEARCHES_PER_CULPRIT}
        if culprits and not self._window.open and self._open_window():
            self._searches.update(culprits)

    def cover(self, repaired: list[Read], iteration: int) -> None:
        self._lasting.cover(repaired, iteration)
        if self.phase is not Phase.WATCHING and self._lasting.patch is not self.plan.scopes:
            self._replan()

    def reopen(self) -> bool:
        if self._window.open or self._open_window():
            return True
        self._reporter.note_blind_spot(
            f"the loop changed shape more than {FREE_REOPENINGS} times, and some of its shapes were not watched"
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
        if self._ledger.running.backwards or not self._running:
            return
        self.settled_at = window.iteration
        self._policy.follow(window.iteration)
        if not window.open and self.plan.anomaly == self._policy.wants_anomaly:
            return
        closes = window.open and window.is_over(after_event)
        closes = closes and not (window.may_wait() and self._ledger.gradients.awaits_a_step())
        if closes:
            window.close()
            self.taps.numpy_writes.stop()
            self.taps.saves.expect_forward(False)
            self.adoption.release()
        if window.open:
            self.adoption.follow(window.iteration)
        if closes or self.plan.anomaly != self._policy.wants_anomaly:
            self._replan()
        if closes:
            self._on_window_closed()
        elif window.open:
            names_at_once = self._reporter.settings.on_violation != "patch" and window.iteration < 1
            self.taps.numpy_writes.suspect_all(names_at_once)
            self.taps.writes.follow_imports()

    def _replan(self) -> None:
        has_threads = self._ledger.aliases.expects_unhooked or threading.active_count() > 1
        flags = (
            self._policy.wants_anomaly,
            self._has_side_doors,
            self._writes_through_aliases,
            has_threads,
            self._reporter.settings.always_on,
            self._follows_gradients,
        )
        situation = Situation(self._running, self._window.open, self._saw_forward, self._lasting.patch, *flags)
        plan = plan_for(situation, self.can)
        if plan != self.plan:
            self.plan, self.phase = plan, plan.phase
            self.rests = plan.phase is Phase.IDLE and not (plan.anomaly or plan.gradients)
            self.taps.apply(plan)

    def _on_window_closed(self) -> None:
        self._reporter.tell_pending(self._window.iteration)
        if not self._window.reopenings:
            self._reporter.tell_summary()
            for alarm in self._policy.foresee_exit(self.moment()):
                self._reporter.hint(alarm)
