"""What happens around each backward."""

from __future__ import annotations

import threading
from typing import Any, Sequence

from torch import Tensor

from gradsafe_plugins.errors import GradSafeError, our_code, raise_as_ours
from gradsafe_plugins.lifecycle.monitor import Monitor
from gradsafe_plugins.observe import engine
from gradsafe_plugins.observe.adoption import IN_PLACE_ERROR, LOST_WHILE_IDLE
from gradsafe_plugins.observe.compilers import is_compiling
from gradsafe_plugins.observe.engine import EngineCall
from gradsafe_plugins.observe.events import Backward, Read, Write
from gradsafe_plugins.observe.graph import Node, roots_of
from gradsafe_plugins.observe.saves import NUMPY, IgnoredFault, Saved
from gradsafe_plugins.observe.sites import NOWHERE, call_site, line_of
from gradsafe_plugins.observe.tensors import describe
from gradsafe_plugins.rules import non_finite_gradient, saved_tensor_mutated, stale_graph, step_before_backward
from gradsafe_plugins.rules.alarm import Alarm

_LOST_RECOMPUTED = "backward also recomputes part of the graph, by a means unknown to gradsafe, from the new weights"
_OTHER_THREAD = "a forward pass ran on a thread that gradsafe does not hook; only PyTorch's own check applied there"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unattributed: list[Read] = []  # made by the node that is running


class Backwards:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._instruments = monitor.instruments
        self._thread = _Thread()
        monitor.instruments.saves.on_read = self._on_read

    def run(self, call: EngineCall) -> Any:
        instruments = self._instruments
        if instruments.hooks.thread.disabled or is_compiling():
            return call.run()  # torch.func, or the compiler on fake tensors
        if instruments.running and instruments.current_backward() is not None:
            return self._run_following_nodes(call)
        try:
            backward = self._begin(call)
        except Exception as error:
            raise_as_ours(error)
        try:
            result = self._run_as(backward, call)
        except RuntimeError as error:
            with our_code():
                self._explain(error, backward, call)
            raise
        else:
            if instruments.phase != "idle" or backward.reads:
                with our_code():
                    self._end(backward, call)
            return result
        finally:
            for read in backward.reads:
                read.node = None
            backward.error, backward.outputs = None, ()

    def _begin(self, call: EngineCall) -> Backward:
        monitor, instruments, window = self._monitor, self._instruments, self._monitor.window
        place, identity = call_site(window.open)
        if not window.expects_steps and monitor.watching:
            window.expects_steps = instruments.gradients.awaits_a_step()
        window.before_backward(identity)
        if window.is_new(identity):
            monitor.reopen()
        backward = monitor.last_backward = Backward(
            place, monitor.new_event(), window.iteration, identity, call.accumulates, call.retains_graph
        )
        backward.outputs = call.outputs
        monitor.non_finite_source = None
        if not call.accumulates:
            instruments.gradients.last_returned = backward.serial
        if instruments.phase == "idle":
            return backward
        instruments.numpy_writes.stop()
        instruments.arm()
        instruments.saves.last_step = monitor.last_step_serial
        gradients = instruments.gradients
        if gradients.tracking:
            gradients.note_changes_by_hand(gradients.refresh())
        if monitor.watching:
            monitor.reporter.timeline.add("backward", place, backward.serial, backward.receivers)
            if window.reopenings and window.iteration <= window.opened_at:
                self._adopt(call)
            elif not instruments.saves.count and threading.active_count() > 1 and roots_of(call.outputs):
                monitor.reporter.note_blind_spot(_OTHER_THREAD)
        return backward

    def _adopt(self, call: EngineCall) -> list[tuple[Node, Saved]]:
        instruments = self._instruments
        optimizers = list(instruments.gradients.optimizers.values())
        return instruments.adoption.adopt(
            roots_of(call.outputs), optimizers, instruments.hooks.saw_other_hooks, bool(instruments.checkpoints.regions)
        )

    def _run_as(self, backward: Backward, call: EngineCall) -> Any:
        instruments = self._instruments
        instruments.running.append(backward)
        try:
            instruments.thread.backward = backward
            if instruments.phase == "idle":
                return call.run()
            instruments.hooks.backward_running = True
            return self._run_hooked(backward, call) if self._needs_hooks(call) else self._run_following_nodes(call)
        finally:
            instruments.thread.backward = None
            instruments.running.remove(backward)
            instruments.hooks.backward_running = bool(instruments.running)

    def _needs_hooks(self, call: EngineCall) -> bool:
        """The engine copies them for each node that it runs. A patch inside modules brings its own where it must."""
        instruments = self._instruments
        may_recompute_with_new_weights = instruments.lasting.guards_steps or self._monitor.graph_outlived_step
        return instruments.hooks.everywhere or call.creates_graph or may_recompute_with_new_weights

    def _run_hooked(self, backward: Backward, call: EngineCall) -> Any:
        instruments, watchers = self._instruments, self._instruments.saves.watchers

        def on_recomputed(saved: Saved) -> None:
            if not instruments.checkpoints.thread.depth and instruments.current_backward() is backward:
                backward.recomputed.add(saved.key)

        try:
            if not call.creates_graph:
                watchers.append(on_recomputed)
            if not instruments.adoption.recomputes:
                return instruments.hooks.call(self._run_following_nodes, call)
            with instruments.adoption.old_weights_for_recomputation():
                return instruments.hooks.call(self._run_following_nodes, call)
        finally:
            if on_recomputed in watchers:
                watchers.remove(on_recomputed)

    def _run_following_nodes(self, call: EngineCall) -> Any:
        """Old torch cannot say which node is running, and none says which one made a NaN."""
        monitor = self._monitor
        if monitor.anomaly.on or (
            engine.current_node is None
            and (monitor.graph_outlived_step or (monitor.watching and self._instruments.saves.damaged))
        ):
            with engine.after_each_node(roots_of(call.outputs), self._after_node):
                return call.run()
        return call.run()

    def _after_node(self, node: Node, produced: Sequence[Any]) -> None:
        while self._thread.unattributed:
            engine.attribute(self._thread.unattributed.pop(), node)
        monitor = self._monitor
        if monitor.anomaly.on and monitor.non_finite_source is None and not non_finite_gradient.all_finite(produced):
            monitor.non_finite_source = Read(NOWHERE, 0, "")
            engine.attribute(monitor.non_finite_source, node)
            monitor.non_finite_source.node = None

    def _on_read(self, read: Read) -> None:
        backward = self._instruments.current_backward()
        if backward is None:
            if read.loss:  # someone is looking at the graph, or the checker has stopped
                raise GradSafeError(f"a variable has been {IN_PLACE_ERROR}: {read.loss}", self._monitor.reporter.report)
            return
        backward.reads.append(read)
        if engine.current_node is not None:
            engine.attribute(read, engine.current_node())
        else:
            self._thread.unattributed.append(read)
        if read.loss:
            try:
                self._judge_reads(backward)
            except GradSafeError as error:
                backward.error = error
                raise

    def _end(self, backward: Backward, call: EngineCall) -> None:
        monitor, instruments, gradients = self._monitor, self._instruments, self._instruments.gradients
        self._thread.unattributed.clear()
        if instruments.phase == "off":
            return
        instruments.saves.sweep()
        monitor.new_event()
        if backward.reads and monitor.graph_outlived_step:
            stale_graph.find_stale_parameters(backward, gradients)
            if backward.stale:
                monitor.saw_stale_gradient = True
                gradients.track(True)
        if gradients.tracking:
            gradients.credit(backward, gradients.refresh())
            for item in call.inputs if backward.stale and not call.accumulates else ():
                gradient = gradients.of(item) if isinstance(item, Tensor) else None
                if gradient is not None:
                    gradient.offered = backward
        if monitor.watching:
            monitor.count_backward()
            monitor.window.expects_steps |= bool(backward.receivers)
            monitor.leaks.trace(backward, roots_of(call.outputs))
            for optimizer in monitor.never_steps.on_backward(backward):
                monitor.reporter.names.optimizer(optimizer)  # at exit, the frames that know its name are gone
        if backward.reads:
            self._judge_reads(backward)
            monitor.reporter.tell_pending(monitor.window.iteration, mid_iteration=True)
        monitor.settle(after_event=True)

    def _judge_reads(self, backward: Backward, preface: str = "") -> None:
        monitor, instruments = self._monitor, self._instruments
        faults: dict[object, tuple[Write, list[Read]]] = {}
        for read in backward.reads:
            write = read.write
            if write is None:
                continue
            if write.step is not None and write.step.storages & backward.recomputed:
                read.loss = _LOST_RECOMPUTED
            culprit = write.step is None, line_of(write.place) or (None, line_of(read.place))
            faults.setdefault(culprit, (write, []))[1].append(read)
            if not read.loss:
                monitor.patch_grew |= instruments.lasting.cover(read, culprit, backward.iteration)
            if write.operation == NUMPY and write.place is None:
                instruments.numpy_writes.suspects.add(line_of(read.place))
        alarms = [
            saved_tensor_mutated.check(write, reads, backward)
            if write.step is None
            else step_before_backward.check(write.step, reads, backward)
            for write, reads in faults.values()
        ]
        if any(alarm.stops for alarm in alarms):
            alarms = self._replaced(alarms, stale_graph.behind_lost_weights(backward, instruments.gradients))
        elif monitor.settings.on_violation == "raise" or monitor.anomaly.on:
            alarms = self._replaced(alarms, stale_graph.foregone(backward))
        for alarm in alarms:
            if alarm.rule != stale_graph.RULE and any(read.loss == LOST_WHILE_IDLE for read in alarm.victims):
                hint = f'`check_iters={backward.iteration + 2}` or `"all"` would name the write and repair it'
                alarm.advice = f"{hint}. Otherwise: {alarm.advice}" if alarm.culprit else hint
        monitor.judge(alarms, preface)

    def _replaced(self, alarms: list[Alarm], stale: Alarm | None) -> list[Alarm]:
        """A run that stops at the backward cannot wait for the step to say which of the two rules it is."""
        others = [alarm for alarm in alarms if alarm.rule != step_before_backward.RULE]
        if stale is None or len(others) == len(alarms) or self._monitor.reporter.ignores(stale.rule, stale.culprit):
            return alarms
        return [*others, stale]

    def _explain(self, error: RuntimeError, backward: Backward, call: EngineCall) -> None:
        """Raise a better error if this is one of PyTorch's that we know more about."""
        monitor, text = self._monitor, str(error)
        self._thread.unattributed.clear()
        if monitor.watching:
            monitor.count_backward()
        if isinstance(backward.error, GradSafeError) and backward.error is not error:
            raise backward.error from None
        if isinstance(error, (GradSafeError, IgnoredFault)):
            return
        if stale_graph.FREED_ERROR in text:
            monitor.judge([stale_graph.freed(backward)], text)
        elif non_finite_gradient.NAN_ERROR in text and monitor.anomaly.on:
            alarm = non_finite_gradient.alarm(backward, monitor.non_finite_source)
            alarm.stops = True
            monitor.judge([alarm], text)
        elif IN_PLACE_ERROR in text:
            reads = [self._lost_read(node, saved) for node, saved in self._adopt(call)]
            named = [read for read in reads if read.tensor[read.tensor.index("[") :] in text]
            unknown = Read(NOWHERE, 0, "", Write("", None), stock_raises=True, loss=LOST_WHILE_IDLE)
            backward.reads += [read for read in named or [unknown] if read.write and not monitor.is_ignored(read.write)]
            if named or not any(entry.startswith(_MUTATION_RULES) for entry in monitor.settings.ignore):
                self._judge_reads(backward, text)

    def _lost_read(self, node: Node, saved: Saved) -> Read:
        write = saved.damage.write if saved.damage else Write("", None)
        read = Read(NOWHERE, 0, describe(saved.tensor), write, stock_raises=True, loss=LOST_WHILE_IDLE)
        engine.attribute(read, node)
        return read


_MUTATION_RULES = (saved_tensor_mutated.RULE, step_before_backward.RULE)
