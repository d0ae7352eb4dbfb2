"""This module moves a run from phase to phase: every check in the window, then the lighter ones, and back again.

The handlers of backward, step and clip share the one `Controller`, and reach the other parts of the session through it.
"""

from __future__ import annotations

import threading
from collections import Counter
from typing import Callable

from gradsafe_plugins._torch.compilers import is_jit_tracing
from gradsafe_plugins._torch.self_test import capabilities
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Backward, Read
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.report.model import MAX_VICTIMS
from gradsafe_plugins.rules.rule import RunState
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.tracker import Tracker
from gradsafe_plugins.session.plan import Phase, Plan
from gradsafe_plugins.session.policy import Policy
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.variables import variables_with_graphs
from gradsafe_plugins.session.window import FREE_REOPENINGS, Window
from gradsafe_plugins.source.places import NOWHERE, module_of, outside_modules

_SEARCHES_PER_CULPRIT = 2  # how often the window may reopen to find the saves that one faulty line overwrites
_GRAPH_SEARCHES = 3  # how often to search for variables that hold graphs; a loop that keeps one does so from the start
_TOO_MANY_CHANGES = (
    f"the training loop changed more than {FREE_REOPENINGS} times (a new optimizer, a new line that calls backward "
    "or step, or other trainable parameters), and some later changes were not fully checked"
)


class Controller:
    """The controller knows where the run stands, and calls `apply` with each new plan of the checks to switch on."""

    def __init__(self, reporter: Reporter, apply: Callable[[Plan], None]) -> None:
        self.lock = threading.RLock()  # for programs that train on several threads
        self.reporter = reporter
        self.window = Window(lambda: reporter.settings)
        self.can = can = capabilities()
        self.loop = loop = Loop(reporter.ignores_write, can.sequence_numbers, reporter.names.module)
        self.replicas = Replicas(loop.running)
        self.policy = Policy(loop, self.replicas, reporter, self.window)
        self.tracker = Tracker(
            loop,
            lambda: reporter.settings.max_copy_mb,
            lambda: reporter.settings.on_violation != "warn",
            can,
            self._on_forward,
            reporter.note_blind_spot,
            self._on_unrepairable,
        )
        self.plan, self.phase = Plan(), Phase.OFF  # not properties, since every event reads them several times
        self.only_counts = False  # nothing is checked, and iterations are only counted
        self.unchecked_until = 0  # the serial at which `only_counts` last became False
        self.phase_updated_at = -1  # the iteration in which `update_phase` last ran
        self.follows_backward = False  # no forward has begun since the last backward that ran with `plan.details`
        self._apply = apply
        self._running = False
        self._saw_forward = False
        self._has_repaired = False
        self._allows_hooks = True  # False under compiled autograd
        self._graph_searches = 0
        self._searches: Counter[object] = Counter()  # the windows opened to find the saves of each faulty line
        self._sampled: dict[object, set[int]] = {}  # the ids of the modules in which each faulty line wrote

    def run_state(self, scaled: bool = False) -> RunState:
        """Return the `RunState` to pass to the rules. `scaled` says that `GradScaler.step` is running."""
        window, plan = self.window, self.plan
        checks_order = plan.gradients and not self.reporter.has_stopped
        policy = self.reporter.settings.on_violation
        counts = window.iteration, window.accumulation_start, window.updates
        is_watching = checks_order and plan.phase is Phase.WATCHING
        serial, reads_values = window.accumulation_serial, checks_order and plan.checksums
        return RunState(checks_order, policy, plan.anomaly, *counts, scaled, serial, is_watching, reads_values)

    def start(self) -> None:
        self._running = True
        self._replan()
        self.new_event()
        self.update_phase()

    def stop(self) -> None:
        """Switch everything off. This takes no lock, since a forked child calls it too."""
        self._running, self.only_counts, self.plan, self.phase = False, False, Plan(), Phase.OFF
        self._apply(self.plan)
        self.tracker.saves.expect_tracing()  # a graph may outlive the checker
        self.tracker.numpy_writes.stop()
        self.tracker.pack_hook.expect_forward()  # a thread that still has our hooks drops them at its next save
        self.tracker.callbacks.log.sweep(None)

    def new_event(self) -> int:
        """Return the serial for a new event. The first tensor that is saved after it marks the start of a forward."""
        self.tracker.pack_hook.after_event()
        return self.tracker.saves.new_event()

    def _on_forward(self) -> bool:
        """Handle the first save after an event, and return whether this thread's saves are to be checked."""
        if not self.plan.hooks:
            HOOK_STACK.sync()
            return False
        if is_jit_tracing():
            return False  # wrapping halfway would make the trace differ from its check
        self.note_training()
        running = self.loop.running
        if running.current() is None:
            is_beside = (running.backwards or running.stepping) and not running.thread.trains
            if is_beside and not self.loop.gradients.has_optimizer(threading.get_ident()):
                HOOK_STACK.leave_thread()
                return False
            self.reporter.timeline.add("forward", outside_modules(), self.tracker.saves.serial)
            if self.follows_backward and self._graph_searches < _GRAPH_SEARCHES:
                self.follows_backward = False
                self._graph_searches += 1
                self.find_kept_graphs()
        return True

    def find_kept_graphs(self) -> None:
        """Note which variable holds which graph. By the time an old graph fails, the variable holds a newer one."""
        self.loop.origins.note_variables(variables_with_graphs())

    def _on_unrepairable(self, reads: list[Read]) -> None:
        """Report overwritten tensors in a compiled graph for which no repaired backward can be built."""
        with our_code(), self.lock:
            backward = Backward(None, self.new_event(), self.window.iteration, reads=reads)
            self.policy.after_backward(backward, self.run_state())

    def note_training(self) -> None:
        """Note that the program has begun to train, so that its in-place operations are wrapped from now on."""
        if not self._saw_forward:
            with self.lock:
                self._saw_forward = True
                self._replan()

    def remove_hooks(self) -> None:
        """Take our saved-tensor hooks off for the rest of the run."""
        self._allows_hooks = False
        self._replan()

    def note_repairs(self, repaired: list[Read]) -> None:
        """Switch on what a repair needs, and check the next iteration more closely if the faulty line is new.

        After the window, a saved tensor keeps only its innermost frame. If that frame is torch's, the window reopens
        to find the user's line.
        """
        if not self._has_repaired and self.tracker.saves.may_repair():
            self._has_repaired = True
            self._replan()
        culprits = {read.line_key for read in repaired}
        # One line may call many layers. A sampled iteration checks each new one's values, and finds who saved them.
        writers = {(read.line_key, id(module_of(read.write.place or NOWHERE))) for read in repaired if read.write}
        for culprit, module in writers:
            known = self._sampled.setdefault(culprit, set())
            if module not in known and len(known) < MAX_VICTIMS:  # a layer that is made for each call is always new
                known.add(module)
                self.window.sample_next()
        placed = {read.line_key for read in repaired if read.place[0]}
        self._searches.update(dict.fromkeys(placed, _SEARCHES_PER_CULPRIT))
        unplaced = [culprit for culprit in culprits if self._searches[culprit] < _SEARCHES_PER_CULPRIT]
        if unplaced and not self.window.open and self._open_window():
            self._searches.update(unplaced)

    def reopen(self) -> None:
        """Open the window again for a loop that has changed, or note a blind spot if it may not open yet."""
        if not (self.window.open or self._open_window()):
            self.reporter.note_blind_spot(_TOO_MANY_CHANGES)

    def _open_window(self) -> bool:
        if not self.window.reopen():
            return False
        self._saw_forward = True
        self._replan()
        self.new_event()
        return True

    def restart(self) -> None:
        """Begin a full window, for a new training run inside this one."""
        was_open = self.window.open
        self.window.restart()
        if not was_open:
            self._saw_forward = self.plan.writes
            self._replan()
            self.new_event()

    def update_phase(self, after_event: bool = False) -> None:
        """Change the phase if it is time. Inside a backward, the engine would undo a change of the thread's state."""
        window = self.window
        if self.loop.running.backwards or not self._running:
            return
        self.phase_updated_at = window.iteration
        self.policy.update_anomaly_mode(window.iteration)
        self.tracker.follow_imports()
        if not window.open and window.toggles_sampling(after_event):
            self._replan()
        if not window.open and self.plan.anomaly == self.policy.wants_anomaly:
            return
        closes = window.open and window.is_over(after_event)
        closes = closes and not (window.may_wait() and self.loop.gradients.awaits_a_step())
        if closes:
            window.close()
            self.tracker.numpy_writes.stop()
        if closes or self.plan.anomaly != self.policy.wants_anomaly:
            self._replan()
        if closes:
            self.reporter.tell_pending(window.iteration)
            if not window.reopenings:
                self.reporter.tell_summary()
                self.policy.give_hints(self.run_state())
        elif window.open:
            names_at_once = self.reporter.settings.on_violation != "patch" and window.iteration < 1
            self.tracker.numpy_writes.suspects_all = names_at_once

    def _replan(self) -> None:
        """Work out which checks should be on now, and apply that plan if it has changed."""
        can, is_open = self.can, self.window.open
        checks = is_open or self.reporter.settings.always_on or self._has_repaired
        reads_values = is_open or (checks and self.window.is_sampling)
        plan = Plan(
            Phase.WATCHING if is_open else Phase.PATCHED if self._has_repaired else Phase.IDLE,
            hooks=can.repair and checks and self._allows_hooks,
            # Writes are wrapped only from the first forward on, so that the program's imports see an unpatched torch.
            writes=can.order and checks and self._saw_forward,
            gradients=can.order and checks,
            details=can.repair and reads_values,
            checksums=reads_values,
            anomaly=self.policy.wants_anomaly,
        )
        if self._running and plan != self.plan:
            self.plan, self.phase = plan, plan.phase
            if self.only_counts:
                self.unchecked_until = self.tracker.saves.new_event()
            self.only_counts = plan.phase is Phase.IDLE and not (plan.anomaly or plan.gradients)
            self._apply(plan)
