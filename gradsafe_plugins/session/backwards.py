"""What happens around each backward."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Sequence

from gradsafe_plugins._torch import engine
from gradsafe_plugins._torch.compilers import is_compiling
from gradsafe_plugins._torch.dates import now
from gradsafe_plugins._torch.devices import all_finite, is_capturing
from gradsafe_plugins._torch.engine import EngineCall, Node
from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.hooks import hooks_are_allowed
from gradsafe_plugins._torch.tensors import describe
from gradsafe_plugins.errors import IN_PLACE_ERROR, GradSafeError, our_code, raise_as_ours
from gradsafe_plugins.ledger.events import UNKNOWN_WRITE, Backward, Read, next_serial
from gradsafe_plugins.ledger.graph import leaf_of, roots_of, walk
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.origins import FREED_ERROR
from gradsafe_plugins.ledger.places import NOWHERE, Place, call_site
from gradsafe_plugins.ledger.records import LOST_PAST_TRIPWIRE, LOST_UNSEEN, LOST_WHILE_IDLE
from gradsafe_plugins.ledger.saved import OVERWRITTEN_PREFIX
from gradsafe_plugins.session.course import Course
from gradsafe_plugins.session.plan import Phase
from gradsafe_plugins.session.policy import Policy
from gradsafe_plugins.session.proof import Proof
from gradsafe_plugins.session.repeats import Repeats
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.steps import Steps
from gradsafe_plugins.session.unwatched import UnwatchedForwards
from gradsafe_plugins.session.window import Window

_FIRST_SURVEY, _SURVEYED_IN_A_ROW = 28, 4
_TAPS = 2  # frames of ours around a backward
_CAPTURED = "a backward was captured in a CUDA graph, whose replays pass no tap"


class Backwards:
    """The handler of the tap on the engine."""

    def __init__(
        self, ledger: Ledger, window: Window, course: Course, policy: Policy, reporter: Reporter, steps: Steps
    ) -> None:
        self._ledger = ledger
        self._running = ledger.running
        self._gradients = ledger.gradients
        self._readings = ledger.readings
        self._saves = ledger.saves
        self._suspects = ledger.suspects
        self._origins = ledger.origins
        self._window = window
        self._course = course
        self._taps = course.taps
        self._policy = policy
        self._reporter = reporter
        self._steps = steps
        self._proof = Proof(ledger, course)
        self._repeats = Repeats()
        self._unwatched = UnwatchedForwards(course.can.dates)
        self._survey_at = _FIRST_SURVEY  # a count of backwards
        self._thread = 0  # of the last backward that was not at rest

    def run(self, call: EngineCall) -> Any:
        if not hooks_are_allowed() or is_compiling():
            return call.run()  # torch.func, or the compiler on fake tensors
        if self._running.backwards and self._running.current() is not None:
            return self._run_nested(call)
        place, identity = call_site(self._window.open, _TAPS)
        if self._course.rests and identity in self._window.shapes and self._has_nothing_to_do(call):
            return self._run_at_rest(call, place, identity)
        backward = None
        try:
            try:
                with self._course.lock:
                    backward = self._begin(call, place, identity)
                    self._running.enter(backward)
                    if self._ledger.shards.is_in_use:
                        self._steps.sharded.search(backward, call.inputs)
                    if self._suspects.entries and self._course.plan.tripwire:
                        self._adopt_stale(backward)
                    if self._course.phase is Phase.WATCHING:
                        self._watch(backward)
                    if self._course.plan.records or self._saves.damaged.references:
                        self._proof.before(backward, call.inputs)
            except Exception as error:
                raise_as_ours(error)
            result = self._run_to_end(backward, call)
        finally:
            if backward is not None:
                self._leave(backward)
                backward.let_go_of_graph()
        return result

    def _run_nested(self, call: EngineCall) -> Any:
        self._readings.note_nested_backward()
        try:
            with self._readings.rewinder.paused():
                return self._launch(call)
        except RuntimeError as error:
            for backward in self._running.candidates() if FREED_ERROR in str(error) else ():
                backward.note_nested_failure(roots_of(call.outputs))
            raise

    def _has_nothing_to_do(self, call: EngineCall) -> bool:
        others = self._running.backwards or threading.get_ident() != self._thread
        is_due = self._gradients.backwards >= self._survey_at
        has_work = is_due or self._ledger.has_work() or self._ledger.shards.is_in_use
        return not (others or call.creates_graph or has_work or self._reporter.has_news)

    def _run_at_rest(self, call: EngineCall, place: Place, identity: object) -> Any:
        """The way of nearly every backward of a long run. Each call costs, since the model has emptied the caches."""
        window, plan = self._window, self._course.plan
        window.before_backward(identity)
        if plan.tripwire:
            self._suspects.follow(window.iteration)
        self._reporter.count_iteration(window.iteration, plan)
        self._gradients.backwards += 1
        flags = call.accumulates, call.retains_graph
        backward = Backward(place, next_serial(), window.iteration, identity, *flags, outputs=call.outputs)
        self._origins.recent.append((now(), backward))
        readers = self._ledger.history.newest_reader
        try:
            self._running.enter(backward)
            result = call.run()
        except RuntimeError as error:
            self._on_error(error, backward)
            raise
        else:
            if backward.reads or backward.doubts or readers != self._ledger.history.newest_reader:
                with our_code(), self._course.lock:  # a hook on a leaf has built a graph of its own
                    self._end(backward, call)
        finally:
            self._running.leave(backward)
            if self._readings.ran:
                self._readings.after_backward(backward.retains_graph)
            backward.let_go_of_graph()
        self._reporter.keep_current()
        return result

    def _on_error(self, error: RuntimeError, backward: Backward) -> None:
        if not isinstance(error, GradSafeError):
            with our_code(), self._course.lock:
                self._explain(str(error), backward)

    def _run_to_end(self, backward: Backward, call: EngineCall) -> Any:
        try:
            result = self._launch(call)
        except RuntimeError as error:
            self._on_error(error, backward)
            raise
        plan = self._course.plan
        has_work = plan.phase is not Phase.IDLE or plan.gradients or self._ledger.has_work()
        if has_work or backward.reads or backward.doubts:
            with our_code(), self._course.lock:
                self._end(backward, call)
        if self._gradients.backwards > self._survey_at:
            self._survey(backward)
        self._reporter.keep_current()
        return result

    def _survey(self, backward: Backward) -> None:
        """A layer may be unfrozen or replaced at any time, and nothing that is tapped shows it."""
        with our_code(), self._course.lock:
            wants_more = self._course.phase in (Phase.IDLE, Phase.PATCHED) and self._policy.survey(backward)
            if not wants_more or self._gradients.backwards > self._survey_at + _SURVEYED_IN_A_ROW:
                self._survey_at = 2 * self._survey_at + self._survey_at.bit_length()  # a loop's backwards take turns

    def _begin(self, call: EngineCall, place: Place, identity: object) -> Backward:
        course, window = self._course, self._window
        self._thread = threading.get_ident()
        if course.phase is Phase.WATCHING:
            self._reporter.names.look_for_optimizers(self._gradients)
            if not window.expects_steps and self._gradients.awaits_a_step():
                window.expect_steps()
        window.before_backward(identity)
        if course.plan.tripwire:
            self._suspects.follow(window.iteration)
        if window.is_new(identity):
            course.reopen()
        self._reporter.count_iteration(window.iteration, course.plan)
        serial = course.new_event()
        flags = call.accumulates, call.retains_graph, call.creates_graph
        backward = Backward(place, serial, window.iteration, identity, *flags, call.outputs)
        self._origins.recent.append((now(), backward))
        self._gradients.before_backward(backward)
        self._reporter.tell_swallowed()
        if course.phase is not Phase.IDLE or self._saves.damaged.references:
            self._taps.numpy_writes.stop()
            course.arm()
        return backward

    def _adopt_stale(self, backward: Backward) -> None:
        course = self._course
        writes = self._taps.stale_slots.adopt(roots_of(backward.outputs))
        if any(write.step is not None for write in writes) and course.phase is not Phase.WATCHING:
            assert backward.place is not None
            course.follow_gradients()
            self._gradients.before_backward(backward)
            self._reporter.timeline.add("backward", backward.place, backward.serial, backward.receivers)

    def _watch(self, backward: Backward) -> None:
        window, reporter = self._window, self._reporter
        assert backward.place is not None
        reporter.timeline.add("backward", backward.place, backward.serial, backward.receivers)
        if is_capturing():
            reporter.note_blind_spot(_CAPTURED)
        if not self._course.can.repair:
            return
        self._course.adoption.follow(window.iteration)
        if window.reopenings and window.iteration <= window.opened_at:
            self._adopt(backward)
        elif spot := self._unwatched.blind_spot(roots_of(backward.outputs), self._saves.count > 0):
            reporter.note_blind_spot(spot)

    def _adopt(self, backward: Backward) -> list[Read]:
        """Return a read for each slot that PyTorch would refuse."""
        if self._taps.hooks.is_blocked or not self._course.can.repair:
            return []  # looking at a slot could run someone else's hook
        reads = []
        for node, saved in self._course.adoption.adopt(roots_of(backward.outputs)):
            assert saved.damage is not None
            write, loss = saved.damage.write, saved.damage.loss or LOST_WHILE_IDLE
            reads.append(Read(NOWHERE, 0, describe(saved.tensor), write, stock_raises=True, loss=loss))
            reads[-1].attribute_to(node)
        return reads

    def _launch(self, call: EngineCall) -> Any:
        plan = self._course.plan
        if not plan.readers:
            return self._run_engine(call)
        return self._taps.hooks.launch(functools.partial(self._run_engine, call), plan.records and call.creates_graph)

    def _run_engine(self, call: EngineCall) -> Any:
        plan, saves = self._course.plan, self._saves
        # Old torch cannot say which node is running, and none says which one made a NaN.
        is_new = plan.phase is not Phase.PATCHED or (self._suspects.entries and self._taps.stale_slots.adopted)
        may_read = self._ledger.graph_outlived_step or (is_new and saves.damaged.references)
        if not plan.anomaly and (engine.current_node is not None or not may_read):
            return call.run()
        # Held only by its own hook, a node would look like garbage, and the collector would drop the user's hooks too.
        nodes = [node for node in walk(roots_of(call.outputs)) if leaf_of(node) is None]
        with contextlib.ExitStack() as handles:
            for node in nodes:
                handles.callback(node.register_hook(functools.partial(self._after_node, node)).remove)
            return call.run()

    def _after_node(self, node: Node, produced: Sequence[Any], received: Sequence[Any]) -> None:
        self._running.attribute_reads(node)
        backward = self._running.current()
        if self._course.plan.anomaly and backward and backward.non_finite_source is None and not all_finite(produced):
            source = Read(NOWHERE, 0, "")
            source.attribute_to(node)
            source.let_go_of_graph()
            backward.note_non_finite(source)

    def _end(self, backward: Backward, call: EngineCall) -> None:
        course, gradients = self._course, self._gradients
        if course.phase is Phase.OFF:
            return
        self._close(backward)
        if course.plan.origins:
            self._origins.after_backward(backward)
            course.carriers.expect()
        course.new_event()
        faulty = backward.faulty_reads
        is_repeat = bool(faulty) and self._repeats.is_repeat(backward)
        if faulty:
            self._note_repairs(backward, faulty, is_repeat)
        if gradients.tracking:
            gradients.credit(backward, gradients.refresh())
            if backward.stale and not call.accumulates:
                gradients.note_returned(backward, call.inputs)
        if course.phase is Phase.WATCHING and backward.receivers:
            self._window.expect_steps()
        self._steps.after_backward()
        if faulty or course.phase is Phase.WATCHING or course.plan.anomaly:
            self._judge(backward, is_repeat)
        course.settle(after_event=True)

    def _judge(self, backward: Backward, is_repeat: bool) -> None:
        course, reporter = self._course, self._reporter
        # Where gradients are followed or anomaly mode is on, the rules learn from each backward.
        has_more_to_do = course.plan.gradients or course.plan.anomaly or reporter.has_news
        is_routine = not has_more_to_do and reporter.settings.on_violation == "patch"
        known = self._repeats.findings_of(backward) if is_repeat and is_routine else None
        if known is not None:
            reporter.count_again(known)
            return
        findings = self._policy.after_backward(backward, course.moment())
        self._repeats.note_findings(backward, findings if is_routine else None)
        reporter.tell_pending(self._window.iteration, mid_iteration=True)

    def _close(self, backward: Backward) -> None:
        """The engine has returned."""
        if self._readings.rewinder.shown:
            self._readings.rewinder.finish()
        if self._taps.stale_slots.follows_backward:
            self._taps.stale_slots.after_backward(backward.reads, backward.serial)
        if backward.reads:
            backward.drop_unread_statistics()
        if backward.reads or backward.doubts:
            self._proof.after(backward)
            self._steps.sharded.after_backward(backward)
        self._leave(backward)
        self._ledger.sweep()
        if self._course.phase is Phase.WATCHING:
            self._reporter.count_backward(backward.iteration, self._saves.count)

    def _leave(self, backward: Backward) -> None:
        # Called twice, in case Ctrl-C cuts the first short while storages are rewound.
        if self._running.leave(backward) or self._readings.rewinder.shown:
            self._readings.after_backward(backward.retains_graph)

    def _note_repairs(self, backward: Backward, faulty: list[Read], is_repeat: bool) -> None:
        by_step = False
        for read in faulty:
            assert read.write is not None
            if read.write.step is not None:
                by_step = True
                self._saves.note_guilty_step(read.write.place)
            elif read.write.operation == EXPOSURE and read.write.place is None:
                self._taps.numpy_writes.suspect(read.place)
        # A read with no storage was repaired by the compiler, and needs no patch.
        repaired, adopted = [read for read in faulty if read.key and not read.loss], self._taps.stale_slots.adopted
        tripped = [read for read in repaired if read.write in adopted and not read.place[0]] if adopted else []
        if not is_repeat:
            self._course.cover([read for read in repaired if read not in tripped], backward.iteration)
        if tripped:
            self._course.look_for_victims(tripped)
        if by_step:
            self._gradients.find_stale(backward)

    def _explain(self, text: str, backward: Backward) -> None:
        """Raise a better error if this is one of PyTorch's, or ours in its words, that we know more about."""
        if self._course.phase is Phase.OFF:
            return
        is_ours = any(read.loss for read in backward.reads)
        for read in backward.reads if self._course.plan.operations is not None else ():
            read.loss = LOST_WHILE_IDLE if read.loss == LOST_UNSEEN else read.loss  # most writes are not tapped
        if not is_ours and IN_PLACE_ERROR in text and OVERWRITTEN_PREFIX not in text:
            named = [read for read in self._adopt(backward) if read.tensor[read.tensor.index("[") :] in text]
            if named or not self._reporter.ignores_some_write():
                loss = LOST_PAST_TRIPWIRE if self._taps.tripwire.is_armed else LOST_WHILE_IDLE
                unknown = Read(NOWHERE, 0, "", UNKNOWN_WRITE, stock_raises=True, loss=loss)
                reads = named or [unknown] * self._course.can.repair
                backward.reads.extend(
                    read for read in reads if read.write and not self._reporter.ignores_write(read.write)
                )
        self._close(backward)
        backward.fail("" if is_ours else text)
        if FREED_ERROR in text:
            self._course.carriers.look()
        if not any(read.loss for read in backward.reads):
            backward.reads.clear()  # it is about to be run again, or the error is not ours
        self._policy.after_backward(backward, self._course.moment())
