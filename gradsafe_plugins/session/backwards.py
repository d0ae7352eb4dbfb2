"""This module runs each backward: it checks the graph beforehand, and then has proof.py and the rules judge it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Sequence

from gradsafe_plugins._torch import engine
from gradsafe_plugins._torch.compilers import is_compiling
from gradsafe_plugins._torch.devices import all_finite, is_capturing
from gradsafe_plugins._torch.engine import EngineCall, Node
from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.hooks import hooks_are_allowed
from gradsafe_plugins._torch.sequence_numbers import next_number
from gradsafe_plugins.errors import IN_PLACE_ERROR, GradSafeError, our_code, raise_as_ours
from gradsafe_plugins.loop.events import LOST_UNHOOKED, UNKNOWN_WRITE, Backward, Read, next_serial
from gradsafe_plugins.loop.graph import leaf_of, nodes_in, roots_of
from gradsafe_plugins.loop.origins import FREED_ERROR
from gradsafe_plugins.report.console import debug, is_debugging
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.tensors import OVERWRITTEN_PREFIX
from gradsafe_plugins.session.controller import Controller
from gradsafe_plugins.session.plan import Phase
from gradsafe_plugins.session.proof import Proof
from gradsafe_plugins.session.steps import Steps
from gradsafe_plugins.source.places import NOWHERE, Place, call_site, line_of, where

# After the window, `_survey` first runs after this many backwards, and for at most this many more in a row.
_FIRST_SURVEY, _SURVEYED_IN_A_ROW = 28, 4
_OWN_FRAMES = 2  # how many of gradsafe's frames lie between the program and `run`
_CAPTURED = "a backward was captured in a CUDA graph, whose replays gradsafe cannot see"
_COMPILED_AUTOGRAD = "compiled autograd is on, so only PyTorch's own check for overwritten tensors applied"
_TOO_LONG = "the graph is too large to check whether an optimizer would apply a gradient from before its last step"


class Backwards:
    """This class handles each call of the autograd engine, which session.py wraps with `run`."""

    def __init__(self, controller: Controller, steps: Steps) -> None:
        self._controller, self._steps = controller, steps
        self._window, self._policy, self._reporter = controller.window, controller.policy, controller.reporter
        self._loop, self._running, self._gradients = controller.loop, controller.loop.running, controller.loop.gradients
        self._tracker, self._saves = controller.tracker, controller.tracker.saves
        self.proof = Proof(controller)
        self._saves_before = 0  # how many tensors had been saved when the last backward began
        self._survey_at = _FIRST_SURVEY  # the next survey comes once this many backwards have run

    def run(self, call: EngineCall) -> Any:
        if not hooks_are_allowed() or is_compiling():
            return call.run()  # torch.func, or the compiler on fake tensors
        if self._running.backwards and self._running.current() is not None:
            return self._run_nested(call)
        place, identity = call_site(self._window.open, _OWN_FRAMES)
        backward = None
        try:
            try:
                with self._controller.lock:
                    backward = self._begin(call, place, identity)
                    self._running.enter(backward)
                    if self._controller.plan.hooks:
                        self.proof.before(backward)
            except Exception as error:
                raise_as_ours(error)
            return self._run_to_end(backward, call)
        finally:
            if backward is not None:
                self._leave(backward)
                backward.let_go_of_graph()

    def _run_nested(self, call: EngineCall) -> Any:
        for running in self._tracker.callbacks.thread.calls[-1:]:
            self._tracker.recomputations.note_nested_backward(running)
            if running.gradients:
                with our_code():
                    self._tracker.calls.values.note_nested_backward(running, call)
        try:
            return self._launch(call)
        except RuntimeError as error:
            for backward in self._running.candidates() if FREED_ERROR in str(error) else ():
                backward.failed_roots = backward.failed_roots or roots_of(call.outputs)
            raise

    def _begin(self, call: EngineCall, place: Place, identity: object) -> Backward:
        controller, window, reporter = self._controller, self._window, self._reporter
        if controller.phase is Phase.WATCHING:
            reporter.names.look_for_optimizers(self._gradients)
            window.expects_steps = window.expects_steps or self._gradients.awaits_a_step()
        window.before_backward(identity)
        if window.is_new(identity):
            controller.reopen()
        reporter.counts.count_iteration(window.iteration, controller.plan)
        flags = call.accumulates, call.retains_graph, call.creates_graph
        serial = next_serial() if controller.only_counts else controller.new_event()
        backward = Backward(place, serial, window.iteration, identity, *flags, call.outputs, bool(call.inputs))
        self._loop.origins.recent.append((next_number(), backward))
        self._gradients.before_backward(backward)
        reporter.tell_caught()
        if not controller.only_counts:
            reporter.timeline.add("backward", place, serial, backward.receivers)
            if is_capturing():
                reporter.note_blind_spot(_CAPTURED)
            self._loop.shards.before_backward()
            self._tracker.numpy_writes.stop()
            controller.note_training()
        return backward

    def _run_to_end(self, backward: Backward, call: EngineCall) -> Any:
        controller = self._controller
        try:
            if controller.plan.hooks and engine.uses_compiled_autograd():
                self.proof.before_compiled_autograd(backward)
                self._reporter.note_blind_spot(_COMPILED_AUTOGRAD)
                controller.remove_hooks()
            result = self._launch(call, backward)
        except RuntimeError as error:
            if not isinstance(error, GradSafeError):
                with our_code(), controller.lock:
                    self._explain(str(error), backward)
            raise
        if not controller.only_counts or backward.reads:
            with our_code(), controller.lock:
                self._end(backward, call)
        if self._gradients.backwards > self._survey_at:
            self._survey(backward)
        self._reporter.keep_current()
        return result

    def _survey(self, backward: Backward) -> None:
        """Show the rules a few backwards after the window, since a layer may be unfrozen or replaced unseen."""
        with our_code(), self._controller.lock:
            wants_more = self._controller.phase in (Phase.IDLE, Phase.PATCHED) and self._policy.survey(backward)
            if not wants_more or self._gradients.backwards > self._survey_at + _SURVEYED_IN_A_ROW:
                # Plain doubling could always land on the same one of a loop's several backwards.
                self._survey_at = 2 * self._survey_at + self._survey_at.bit_length()

    def _launch(self, call: EngineCall, backward: Backward | None = None) -> Any:
        """Run the engine under our hooks. `backward` is None for a call inside another backward."""
        if not self._controller.plan.hooks:
            return self._run_engine(call)
        run, wrappers = functools.partial(self._run_engine, call), self._tracker.callback_wrappers
        shared = wrappers.shared_gradients
        graph: tuple[object, ...] | None = None
        if backward is not None:
            graph, self._saves_before = (backward.identity, self._saves.count - self._saves_before), self._saves.count
        if (self._controller.plan.checksums or self._saves.damaged.references) and wrappers.count:
            graph = graph and (*graph, wrappers.count)
            if shared.graphs if graph is None else graph not in shared.unshared:
                with shared.following(call, graph):
                    return HOOK_STACK.launch(run, call.creates_graph)
        return HOOK_STACK.launch(run, call.creates_graph)

    def _run_engine(self, call: EngineCall) -> Any:
        # Hooks on the nodes say which one is running, which torch 1 cannot, and which one made a NaN.
        is_summed = self._controller.plan.checksums and not (call.inputs and call.creates_graph)  # such graphs grow
        needs_nodes = engine.current_node is None and (self._saves.damaged.references or is_summed)
        if not (needs_nodes or self._seeks_nan()):
            return call.run()
        # Held only by its own hook, a node would look like garbage, and the collector would drop the user's hooks too.
        nodes = [node for node in nodes_in(roots_of(call.outputs)) if leaf_of(node) is None]
        with contextlib.ExitStack() as handles:
            for node in nodes:
                handles.callback(node.register_hook(functools.partial(self._after_node, node)).remove)
            return call.run()

    def _seeks_nan(self) -> bool:
        """Return whether each node's output is checked for NaN. That precedes anomaly mode: a NaN may not recur."""
        plan, is_asked = self._controller.plan, self._reporter.settings.on_violation == "anomaly"
        return plan.anomaly or (is_asked and plan.hooks and plan.phase is Phase.WATCHING)

    def _after_node(self, node: Node, produced: Sequence[Any], received: Sequence[Any]) -> None:
        self._running.attribute_reads(node)
        self._saves.checksums.attribute(node)
        backward = self._running.current()
        if self._seeks_nan() and backward and backward.non_finite_source is None and not all_finite(produced):
            source = Read(NOWHERE, 0, "")
            source.attribute_to(node)
            backward.non_finite_source = source

    def _end(self, backward: Backward, call: EngineCall) -> None:
        """Finish a backward that has succeeded: record its repairs and gradients, and have the rules check it."""
        controller, gradients = self._controller, self._gradients
        if controller.phase is Phase.OFF:
            return
        self._close(backward)
        if controller.plan.details:
            self._loop.origins.after_backward(backward)
            controller.follows_backward = True
        controller.new_event()
        if backward.reads:
            self._note_repairs(backward)
        if gradients.tracking:
            gradients.credit(backward, gradients.refresh())
            if backward.stale and not call.accumulates:
                gradients.note_returned(backward, call.inputs)
        if controller.phase is Phase.WATCHING and backward.receivers:
            self._window.expects_steps = True
        self._steps.after_backward()
        self._policy.after_backward(backward, controller.run_state())
        self._reporter.tell_pending(self._window.iteration)
        controller.update_phase(after_event=True)

    def _close(self, backward: Backward, has_failed: bool = False) -> None:
        """Compare the checksums and decide on the repairs, once the engine has returned."""
        # After the window, checksums are compared only for a repair, since that syncs with the device.
        compares = backward.comparisons and (self._controller.plan.checksums or backward.faulty_reads)
        if backward.final_checks or compares:
            self._saves.checksums.judge(backward, has_failed)
        if backward.reads:
            backward.drop_unread_statistics()
            backward.has_lost_values = any(read.stop_reason for read in backward.reads)
        self.proof.after(backward, self._steps.unknown_step)
        self._leave(backward)
        self._tracker.sweep()
        if self._controller.phase is Phase.WATCHING:
            self._reporter.counts.count_backward(backward.iteration, self._saves.count)

    def _leave(self, backward: Backward) -> None:
        if self._running.leave(backward):
            self._tracker.callbacks.after_backward(backward.retains_graph)

    def _note_repairs(self, backward: Backward) -> None:
        faulty = [(read, read.write) for read in backward.reads if read.write is not None]
        self._saves.faulty_lines.update(filter(None, (line_of(write.place) for _, write in faulty)))
        if any(write.step is not None for _, write in faulty) and not self._gradients.find_stale(backward):
            for read, _ in faulty:
                read.refuse_repair(_TOO_LONG)
        for read, write in faulty:
            if write.operation == EXPOSURE and write.place is None:
                self._tracker.numpy_writes.suspect(read.place)
            if is_debugging() and not read.stop_reason:
                lines = read.tensor, where(read.place), where(write.place)
                debug("repaired %s, saved at %s: %s overwrote it, and nothing else reads its old values", *lines)
        # A read with no storage was repaired by the compiler.
        repaired = [read for read, _ in faulty if read.key and not read.stop_reason]
        if repaired:
            self._controller.note_repairs(repaired)

    def _explain(self, text: str, backward: Backward) -> None:
        """Have the rules check a backward that raised `text`. They may raise a GradSafeError that explains it."""
        if self._controller.phase is Phase.OFF:
            return
        is_ours = any(read.stop_reason for read in backward.reads)
        is_unhooked = not is_ours and IN_PLACE_ERROR in text and OVERWRITTEN_PREFIX not in text
        if is_unhooked and self._controller.can.repair and not self._reporter.ignores_some_write():
            backward.reads.append(Read(NOWHERE, 0, "", UNKNOWN_WRITE, stock_raises=True, stop_reason=LOST_UNHOOKED))
        self._close(backward, has_failed=True)
        backward.failure = "" if is_ours else text
        if FREED_ERROR in text:
            self._controller.find_kept_graphs()
        if not any(read.stop_reason for read in backward.reads):
            backward.reads.clear()  # the backward will be run again, or failed for an unrelated reason
        self._policy.after_backward(backward, self._controller.run_state())
