"""This module puts a checked run together, and installs its wrappers and hooks. checkers.py starts and stops it."""

from __future__ import annotations

from typing import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import clipping, collectives, optimizers, self_test
from gradsafe_plugins._torch.compilers import call_before, has_compiled_code
from gradsafe_plugins._torch.engine import switch_on_anomaly_mode, wrap_engine
from gradsafe_plugins.errors import GradSafeError, our_code
from gradsafe_plugins.loop.replicas import ReductionWrappers
from gradsafe_plugins.saved.write_wrappers import wrap_functional_out
from gradsafe_plugins.session.backwards import Backwards
from gradsafe_plugins.session.clipping import Clipping
from gradsafe_plugins.session.controller import Controller
from gradsafe_plugins.session.plan import Phase, Plan
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.steps import Steps

_STILL_TRAINING = "a training thread was still running when gradsafe stopped checking"
_ONLY_SKIPPED = "the run ended with a GradScaler skipping every step, because the gradients held inf or NaN"


class Session:
    """A session lasts from `start` to `stop`. Its reporter may outlive it, for a run that is resumed."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self._controller = controller = Controller(reporter, self._apply)
        self._loop, self._window, self._tracker = controller.loop, controller.window, controller.tracker
        self.saves = self._tracker.saves
        self._steps = Steps(controller)
        self._backwards = Backwards(controller, self._steps)
        self._clipping = Clipping(controller, self._steps)
        watch_hooks = self._tracker.pack_hook.watch_until_restored
        self._ddp = ReductionWrappers(controller.replicas, self._loop.collectives, watch_hooks)
        self._installed: dict[object, Replacements] = {}  # by the function that installed them
        self._is_concluded = False

    @property
    def phase(self) -> Phase:
        return self._controller.phase

    @property
    def steps(self) -> int:
        return self._window.steps

    def start(self) -> None:
        self.reporter.begin()
        self._note_missing_features()
        self._controller.start()

    def _note_missing_features(self) -> None:
        """Note a blind spot for each feature that this torch version lacks, unless the run clearly did not need it."""
        tracker = self._tracker
        used = {
            "checkpoints": tracker.calls.has_met_hooks or tracker.callbacks.newest > 0,
            "stock_flags": self._backwards.proof.has_met_changed_flags,
            "regions": has_compiled_code(),
            "region_repairs": tracker.regions.has_left_one_unchecked,
            "reductions": collectives.default_group() is not None or self.reporter.ranks.size is not None,
        }
        for spot in self_test.blind_spots(lambda capability: used.get(capability, True)):
            self.reporter.note_blind_spot(spot)

    def restart(self) -> None:
        """Begin a full window, for a new training run inside this one."""
        with self._controller.lock:
            self._controller.restart()

    def unmark(self) -> None:
        """Go back to inferring the iterations, after `mark_iteration` has declared them."""
        self._window.marked = False

    def end_inner_run(self) -> None:
        self.unmark()
        self.reporter.end_inner_run()

    def abandon(self) -> None:
        """Leave torch as it was found."""
        self._controller.stop()
        self._loop.hand_updates.forget()

    def stop(self, error: BaseException | None) -> None:
        """Leave torch as it was found, make the last checks and finish the report. `error` ended the training."""
        self.abandon()
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with our_code():
            try:
                self._note_missing_features()
                if error is not None or not self._is_concluded:
                    self._make_last_checks(error)
            except GradSafeError as stop:
                error = stop
                raise
            finally:
                self.reporter.finish(error)

    def conclude(self, error: BaseException | None) -> None:
        """Make the last checks ahead of `stop`, when training is over and only cleaning up is left."""
        self._is_concluded = True
        with our_code(), self._controller.lock:
            self._make_last_checks(error)

    def _make_last_checks(self, error: BaseException | None) -> None:
        if error is None:
            for spot in self._tracker.recomputations.blind_spots():
                self.reporter.note_blind_spot(spot)
            if self._loop.threads.is_any_still_training():
                self.reporter.note_blind_spot(_STILL_TRAINING)
            if self._loop.gradients.is_scaler_stuck():
                self.reporter.note_blind_spot(_ONLY_SKIPPED)
            self._loop.wiring.compare_values()
            self._controller.policy.at_exit(self._controller.run_state())
        else:
            # A rank of `mp.spawn` hands its exception to the parent, and exits while it handles that.
            error = (error.__context__ or error) if isinstance(error, SystemExit) else error
            with self.reporter.names.among_frames_of(error):
                self._controller.policy.at_error(error)

    def mark_iteration(self, index: int | None, accumulating: bool) -> None:
        with our_code(), self._controller.lock:
            self._window.mark(index, accumulating)
            self.reporter.tell_pending(self._window.iteration)
            self._controller.update_phase()

    def name_optimizer(self, optimizer: Optimizer, name: str, is_fallback: bool = False) -> None:
        gradients = self._loop.gradients
        self.reporter.names.name_optimizer(gradients.unwrap(optimizer) or gradients.info(optimizer), name, is_fallback)

    def name_of(self, optimizer: Optimizer) -> str:
        """Return the name that findings give the optimizer."""
        return self.reporter.names.optimizer(self._loop.gradients.info(optimizer))

    def _apply(self, plan: Plan) -> None:
        """Install and remove wrappers and hooks as the plan says. Nothing is switched in any other place."""
        can, tracker, is_on = self._controller.can, self._tracker, plan.phase is not Phase.OFF
        wanted: dict[Callable[[Replacements], None], bool] = {
            self._wrap_events: is_on and can.order,
            tracker.install_hook_stack: is_on and can.repair,
            tracker.install_hooks: plan.hooks,
            tracker.install_writes: plan.writes,
            # `out=` of torch.nn.functional is not documented, and wrapping it costs every layer.
            wrap_functional_out: plan.writes and plan.phase is not Phase.IDLE,
            self._follow_gradients: plan.gradients,
            self._keep_details: plan.details,
            self._take_checksums: plan.checksums,
            self._compare_recomputations: plan.checksums or plan.phase is Phase.PATCHED,
            switch_on_anomaly_mode: plan.anomaly,
            self._ddp.install: is_on and can.reductions,
            self._ddp.install_while_watching: plan.phase is Phase.WATCHING and can.reductions,
            self._clipping.install: is_on and can.clips,  # never removed early: compiled code would recompile
        }
        for install in reversed(wanted):
            if install in self._installed and not wanted[install]:
                self._installed[install].restore()
                del self._installed[install]
        for install, is_wanted in wanted.items():
            if is_wanted and install not in self._installed:
                install(self._installed.setdefault(install, Replacements()))

    def _follow_gradients(self, replacements: Replacements) -> None:
        replacements.after_restoring(lambda: self._loop.gradients.track(False))
        self._loop.gradients.track(True)

    def _keep_details(self, replacements: Replacements) -> None:
        self._tracker.pack_hook.watch_closely(replacements)
        call_before(replacements, nn.Module, "register_parameter", self._loop.wiring.note_new_parameter)

    def _take_checksums(self, replacements: Replacements) -> None:
        replacements.replace(self.saves.checksums, "is_on", True)

    def _compare_recomputations(self, replacements: Replacements) -> None:
        replacements.replace(self._tracker.calls.values, "is_on", True)

    def _wrap_events(self, replacements: Replacements) -> None:
        wrap_engine(replacements, self._backwards.run)
        collectives.wrap_default_group(replacements, self.reporter.ranks.count)
        optimizers.wrap_steps(replacements, self._steps.run, self._steps.on_created)
        optimizers.wrap_clears(replacements, self._steps.on_clear)
        clipping.wrap_scaler(replacements, "step", self._steps.run_scaled)
        optimizers.wrap_swaps(replacements, self._before_swap)

    def _before_swap(self, *tensors: Tensor) -> None:
        self._loop.gradients.forget_tensors(*tensors)
        self._loop.hand_updates.forget()
