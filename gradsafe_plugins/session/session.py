"""One checked run, put together from its parts. `Checker` and `gradsafe fix` use this, and nothing beneath it."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import clipping, optimizers, process_groups, self_test
from gradsafe_plugins._torch.compilers import has_compiled_code
from gradsafe_plugins._torch.engine import wrap_engine
from gradsafe_plugins.errors import GradSafeError, our_code
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.session.backwards import Backwards
from gradsafe_plugins.session.clipping import Clipping
from gradsafe_plugins.session.course import Course
from gradsafe_plugins.session.plan import Phase
from gradsafe_plugins.session.policy import Policy
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.steps import Steps
from gradsafe_plugins.session.window import Window


class Session:
    """Lives from `start` to `stop`. The reporter may outlive it, for a run that is resumed."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self._is_concluded = False
        self._window = window = Window(lambda: reporter.settings)
        can = self_test.capabilities()
        self._loop = loop = Loop(reporter.ignores_write, can.sequence_numbers, reporter.names.module)
        replicas = Replicas(loop.running)
        self._policy = policy = Policy(loop, replicas, reporter, window)
        self._course = course = Course(loop, window, policy, reporter, can, self._wrap_events)
        self.saves = course.engine.saves
        self._steps = Steps(loop, window, course, policy, reporter)
        course.switchboard.connect(replicas, Clipping(loop, course, self._steps, reporter.timeline).install)
        self._backwards = Backwards(loop, window, course, policy, reporter, self._steps)

    @property
    def phase(self) -> Phase:
        return self._course.phase

    @property
    def steps(self) -> int:
        return self._window.steps

    def start(self) -> None:
        self.reporter.begin()
        self._note_lacks()
        self._course.start()

    def _note_lacks(self) -> None:
        """What this torch lacks is a blind spot, unless the run can be seen to have had no use for it."""
        engine = self._course.engine
        used = {
            "checkpoints": engine.layers.has_met_hooks or engine.callbacks.newest > 0,
            "stock_flags": self._backwards.proof.has_met_changed_flags,
            "regions": has_compiled_code(),
            "region_repairs": engine.regions.has_left_one_unchecked,
            "reductions": process_groups.default_group() is not None or self.reporter.ranks.size is not None,
        }
        for spot in self_test.blind_spots(lambda capability: used.get(capability, True)):
            self.reporter.note_blind_spot(spot)

    def restart(self) -> None:
        """A full window from now, for a new training run inside this one."""
        with self._course.lock:
            self._course.restart()

    def unmark(self) -> None:
        """Iterations are inferred again."""
        self._window.unmark()

    def end_inner_run(self) -> None:
        self.unmark()
        self.reporter.end_inner_run()

    def abandon(self) -> None:
        """Leave torch as it was found."""
        self._course.stop()
        self._loop.hand_updates.forget()

    def stop(self, error: BaseException | None) -> None:
        """Also give the last verdicts. `error` ended the training."""
        self.abandon()
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with our_code():
            try:
                self._note_lacks()
                if error is not None or not self._is_concluded:
                    self._give_last_verdicts(error)
            except GradSafeError as last_verdict:
                error = last_verdict
                raise
            finally:
                self.reporter.finish(error)

    def conclude(self, error: BaseException | None) -> None:
        """Give the last verdicts ahead of `stop`, for a run of which only the clearing up is left."""
        self._is_concluded = True
        with our_code(), self._course.lock:
            self._give_last_verdicts(error)

    def _give_last_verdicts(self, error: BaseException | None) -> None:
        if error is None:
            for spot in self._course.engine.recomputations.blind_spots():
                self.reporter.note_blind_spot(spot)
            if self._loop.threads.is_any_still_training():
                self.reporter.note_blind_spot("a training thread was still running when gradsafe stopped checking")
            if self._loop.gradients.has_one_only_skipped():
                self.reporter.note_blind_spot(
                    "the run ended with a GradScaler skipping every step, because the gradients held inf or NaN"
                )
            self._loop.wiring.compare_values()
            self._policy.at_exit(self._course.run_state())
        else:
            # A rank of `mp.spawn` hands its exception to the parent, and exits while it handles that.
            error = (error.__context__ or error) if isinstance(error, SystemExit) else error
            with self.reporter.names.among_frames_of(error):
                self._policy.at_error(error)

    def mark_iteration(self, index: int | None, accumulating: bool) -> None:
        with our_code(), self._course.lock:
            self._window.mark(index, accumulating)
            self.reporter.tell_pending(self._window.iteration)
            self._course.settle()

    def name_optimizer(self, optimizer: Optimizer, name: str, is_fallback: bool = False) -> None:
        gradients = self._loop.gradients
        self.reporter.names.name_optimizer(gradients.meet(optimizer) or gradients.info(optimizer), name, is_fallback)

    def name_of(self, optimizer: Optimizer) -> str:
        """As findings call it."""
        return self.reporter.names.optimizer(self._loop.gradients.info(optimizer))

    def _wrap_events(self, replacements: Replacements) -> None:
        wrap_engine(replacements, self._backwards.run)
        process_groups.wrap_default_group(replacements, self.reporter.ranks.call_roll)
        optimizers.wrap_steps(replacements, self._steps.run, self._steps.on_created)
        optimizers.wrap_clears(replacements, self._steps.on_clear)
        clipping.wrap_scaler(replacements, "step", self._steps.run_scaled)
        optimizers.wrap_swaps(replacements, self._before_swap)

    def _before_swap(self, *tensors: Tensor) -> None:
        self._loop.gradients.forget_tensors(*tensors)
        self._loop.hand_updates.forget()
