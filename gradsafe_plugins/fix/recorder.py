"""This module measures a trial from inside its process, with or without a checker. worker.py starts it."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, NoReturn, Sequence

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import attributes_of
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import compilers, dynamo
from gradsafe_plugins._torch.engine import EngineCall, in_transform, wrap_engine
from gradsafe_plugins._torch.graphs import lines_of
from gradsafe_plugins._torch.modules import own_state
from gradsafe_plugins._torch.optimizers import wrap_steps
from gradsafe_plugins.fix import footprint
from gradsafe_plugins.fix.comparison import Comparison, same_sample
from gradsafe_plugins.fix.measurements import digest, held_tensors, names_for, number_digest, parameters_of, sketch
from gradsafe_plugins.fix.trial import (
    LOSSES,
    NO_OPTIMIZER,
    BackwardCall,
    Line,
    Outcome,
    RunLimit,
    Sample,
    Series,
    Stack,
    Trial,
    Update,
    stack_of,
)
from gradsafe_plugins.loop.closures import Closure
from gradsafe_plugins.loop.graph import leaf_of, roots_of, walk
from gradsafe_plugins.report.model import Site
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.session.names import Names
from gradsafe_plugins.session.session import Session
from gradsafe_plugins.source.places import Place, frames_of, here, is_user_file, is_user_frame, user_frames

_LAZY = (nn.parameter.UninitializedParameter, nn.parameter.UninitializedBuffer)
_BY_HAND = Series("gradient", "the gradient that backward returns")  # recorded only until an optimizer steps


class Recorder:
    """A Recorder wraps backward, step and a few other functions, and fills an `Outcome` as the program calls them.

    It hands the outcome to `deliver`, which ends the process, so that the user's `finally` blocks save no model.
    """

    def __init__(
        self,
        trial: Trial,
        session: Session | None,
        unedited_line: Callable[[str, int], Line],
        deliver: Callable[[Outcome], NoReturn],
    ) -> None:
        self._trial, self._session, self._unedited_line, self._deliver = trial, session, unedited_line, deliver
        self._process = os.getpid()
        self.outcome = Outcome()
        self._limit = RunLimit(trial)
        self._comparison = None if trial.expected is None else Comparison(trial.expected)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._last_reached_by: dict[int, BackwardCall] = {}  # each optimizer's last backward since its step
        self._state: dict[Series, Sample] = {}  # the result of `_measure_state` after the last step
        self._kept: list[nn.Module | None] = []  # keeps the modules alive until their state is recorded
        self._modules: list[weakref.ref[nn.Module]] = []  # in the order of their creation, copies included
        self._inplace_flags: list[Place] = []  # the stack and the module of each `module.inplace = True`
        self._in_backward = False
        self._variables: dict[str, weakref.ref[Any]] | None = None  # the program's tensors at its first backward
        self._cloned_bytes = 0  # the size of the clones that the user's code has made since the last backward

        replacements = Replacements()  # never restored, since the process ends with the trial
        compilers.prepare()
        wrap_engine(replacements, self._backward)
        wrap_steps(replacements, self._step, self._number)
        for name in ("__init__", "__setstate__"):
            compilers.call_after(replacements, nn.Module, name, self._module_made)
        compilers.call_after(replacements, nn.Module, "__setattr__", self._attribute_set)
        for name in ("item", "__float__"):
            compilers.call_after(replacements, Tensor, name, self._read_out)
        compilers.call_after(replacements, Tensor, "clone", self._cloned)
        with contextlib.suppress(Exception):  # the checker reports it if this torch lacks the function
            dynamo.wrap_backends(replacements, self._compile)

    def _backward(self, call: EngineCall) -> Any:
        if self._in_backward or in_transform() or compilers.is_compiling() or os.getpid() != self._process:
            return call.run()
        self._in_backward = True
        try:
            return self._record_backward(call)
        finally:
            self._in_backward = False

    def _record_backward(self, call: EngineCall) -> Any:
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            self.finish("it trains in several processes; give it the options that make it use only one")
        outcome, stack = self.outcome, _stack_here()
        findings = self._session.reporter.report.findings if self._session else []
        if not self._limit.admits(stack, findings, len(self._optimizers)):
            self.finish()
        self._record(LOSSES, [digest(output) for output in call.outputs if isinstance(output, Tensor)])

        outcome.cloned_bytes, self._cloned_bytes = max(outcome.cloned_bytes, self._cloned_bytes), 0
        if self._variables is None:
            self._variables = held_tensors()
        if self._session:
            outcome.saved_bytes = max(outcome.saved_bytes, footprint.saved_bytes(self._session.saves))
            # Count only optimizers that have stepped, since a target network may have one that is never used.
            stepping = (optimizer for number, optimizer in self._live() if number in outcome.facts.optimizers)
            trained = (p for optimizer in stepping for p in parameters_of(optimizer) if not isinstance(p, _LAZY))
            footprint.note_writes(self._session.saves, trained, outcome.facts)

        leaves = [leaf for leaf in map(leaf_of, walk(roots_of(call.outputs))) if leaf is not None]
        self._note_call(stack, call, leaves)
        left_out = self._trial.left_out.get(tuple(self._unedited_line(*line) for line in stack), ())
        excluded = [p for number, optimizer in self._live() if number in left_out for p in parameters_of(optimizer)]
        earlier = [parameter.grad for parameter in excluded]  # put back below, to drop this backward's share
        for parameter in excluded:
            parameter.grad = None
        result = call.run()
        for parameter, gradient in zip(excluded, earlier):
            parameter.grad = gradient
        if not outcome.facts.steps:
            gradients = [leaf.grad for leaf in leaves] if call.accumulates else result
            self._record_gradients(NO_OPTIMIZER, _BY_HAND, gradients, leaves if call.accumulates else call.inputs)
        return result

    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def recorded(run: Callable[[], Any]) -> Any:
            loss = run()
            self._record_update(optimizer)
            return loss

        closure = Closure.among(step, args, kwargs)
        if closure is None:
            self._record_update(optimizer)
        else:
            args, kwargs = closure.run_through(recorded)
        result = step(*args, **kwargs)
        # Measure now and not at the next backward, since an edit may have moved a write across that backward.
        if self._limit.in_last_iteration:
            self._state = self._measure_state()
        return result

    def _record_update(self, optimizer: Optimizer) -> None:
        """Record the gradient that the optimizer is about to apply."""
        number = self._number(optimizer)
        self.outcome.facts.steps.setdefault(_stack_here(), set()).add(number)
        if number in self._last_reached_by:
            self._last_reached_by.pop(number).last_before.add(number)
        self._limit.updates_since_finding += 1
        if self._session and number not in self.outcome.facts.optimizers:
            self.outcome.facts.optimizers[number] = self._session.name_of(optimizer)
        self.outcome.measured.pop(_BY_HAND, None)  # from now on, the gradients are recorded at each step
        self.outcome.updates.pop(NO_OPTIMIZER, None)
        series = Series("gradient", f"the gradient that {type(optimizer).__name__} #{number + 1} applies")
        parameters = parameters_of(optimizer)
        gradients = [parameter.grad for parameter in parameters]
        scale = getattr(optimizer, "grad_scale", None)  # a fused step unscales by itself
        if isinstance(scale, Tensor):
            gradients = [None if gradient is None else gradient / scale for gradient in gradients]
        self._record_gradients(number, series, gradients, parameters)

    def _compile(self, compilation: dynamo.Compilation) -> Callable[..., Any]:
        self.outcome.facts.compiled.update(lines_of(compilation.graph))
        return compilation.run()

    def _module_made(self, _: None, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if not dynamo.is_compilers_own(module):
            self._modules.append(weakref.ref(module))

    def _attribute_set(self, _: None, module: nn.Module, name: str, value: object) -> None:
        if name == "inplace" and value is True:
            self._inplace_flags.append((here()[0], weakref.ref(module)))

    def _read_out(self, value: object, *_: Any) -> None:
        """Record a number that the user's code has taken from a tensor, such as a metric."""
        frame: FrameType | None = sys._getframe(3)  # the caller, above the two frames of `call_after`
        if frame is not None and frame.f_code.co_name == "__format__":
            frame = frame.f_back
        if frame is not None and isinstance(value, (int, float)) and is_user_frame(frame):
            label = f"a number that {frame.f_code.co_name} in {os.path.basename(frame.f_code.co_filename)} reads"
            self._record(Series("readout", label), [number_digest(value)])

    def _cloned(self, clone: Tensor, *_: Any, **options: Any) -> None:
        if is_user_frame(sys._getframe(3)):
            self._cloned_bytes += clone.numel() * clone.element_size()

    def finish(self, failure: str = "", has_ended: bool = False) -> NoReturn:
        """Complete the outcome, deliver it, and so end the process."""
        outcome = self.outcome
        if not failure:
            for series, now in self._measure_state().items():
                # An edit may have moved a write to after the last step.
                wanted = (self._trial.expected or {}).get(series)
                is_final = has_ended or (wanted and same_sample(now, wanted[0]))
                self._record(series, now if is_final else self._state.get(series, now))
            failure = self._comparison.finish() if self._comparison else ""
            outcome.differs = bool(failure)
        outcome.failure, outcome.has_ended, outcome.has_compiled = failure, has_ended, compilers.has_compiled_code()
        outcome.stop_point = self._limit.stop_point
        outcome.iterations = self._limit.iterations + (has_ended and outcome.stop_point.backwards > 0)
        if self._session:
            outcome.report = self._session.reporter.report
            self._describe_findings()
        self._deliver(outcome)

    def _record_gradients(
        self, number: int, series: Series, gradients: Sequence[Tensor | None], owners: Sequence[Any]
    ) -> None:
        sample = [digest(gradient) for gradient in gradients]
        if self._trial.sketches:
            sizes = [it.numel() if isinstance(it, Tensor) and not isinstance(it, _LAZY) else 0 for it in owners]
            update = Update(self._limit.iterations, sample, sketch(gradients, sizes))
            self.outcome.updates.setdefault(number, []).append(update)
        self._record(series, sample)

    def _record(self, series: Series, sample: Sample) -> None:
        if os.getpid() != self._process:
            return  # a data loader's worker
        self.outcome.measured.setdefault(series, []).append(sample)
        if self._comparison and (difference := self._comparison.add(series, sample)):
            self.outcome.differs = True
            self.finish(f"{difference} in iteration {self._limit.iterations}")

    def _measure_state(self) -> dict[Series, Sample]:
        """Measure parameters, buffers and lasting variables. An edit can break an EMA that no loss depends on yet."""
        state: dict[Series, Sample] = {}
        for number, reference in enumerate(self._modules):
            module = reference()
            if module is None or isinstance(module, torch.jit.ScriptModule):
                continue
            for name, value in own_state(module).items():
                if isinstance(value, Tensor) and not isinstance(value, _LAZY):
                    state[Series("state", f"{name} of {type(module).__name__} #{number + 1}")] = [digest(value)]
        for expression, variable in (self._variables or {}).items():
            if (values := variable()) is not None:  # it has outlived its iteration, as a table or a queue does
                tensor = values if isinstance(values, Tensor) else torch.tensor(values.copy())
                state[Series("variable", f"`{expression}`")] = [digest(tensor)]
        return state

    def _note_call(self, stack: Stack, call: EngineCall, leaves: list[Tensor]) -> None:
        """Record which optimizers this backward reaches, and the expressions that name them where it is called."""
        calls = self.outcome.facts.backwards
        reached = set(map(id, call.inputs or leaves))
        if stack not in calls:
            # The program may end, and drop its modules, before their state is recorded.
            self._kept = [reference() for reference in self._modules]
            calls[stack] = BackwardCall(call.accumulates)
        known = calls[stack]
        frame = next(user_frames(), None)
        for number, optimizer in self._live():
            if frame is not None and number not in known.names:
                known.names[number] = names_for(optimizer, frame)
            if not reached.isdisjoint(map(id, parameters_of(optimizer))):
                known.reaches.add(number)
                if call.accumulates:
                    self._last_reached_by[number] = known

    def _describe_findings(self) -> None:
        """Add to the facts the user's files, and the lines that gave each faulty module `inplace=True`."""
        facts = self.outcome.facts
        files = {name: attributes_of(module).get("__file__") for name, module in list(sys.modules.items())}
        own = (file for name, file in files.items() if file and is_user_file(file, name) and not is_installed(file))
        scripts = (file for stack in facts.backwards for file, _ in stack[:1])  # `__main__` may have been put back
        facts.imported = [*map(os.path.abspath, own), *scripts]
        for finding in self.outcome.report.findings:
            if finding.culprit and finding.culprit.module:
                facts.inplace_set_at[finding.culprit.module] = self._inplace_set_at(finding.culprit)

    def _inplace_set_at(self, culprit: Site) -> list[Stack]:
        """Return where the culprit's module got `inplace=True`, or if it is a copy, where others of its class did."""
        names, sites = Names(), []
        for frames, reference in reversed(self._inplace_flags):
            kind = type(reference and reference())
            if f"{kind.__module__}.{kind.__qualname__}" == culprit.module_class:
                sites.append(names.site((frames, reference)))
        path = (culprit.module or "").partition(".")[2]  # drop the root module's name, which varies by frame
        found = [site for site in sites if site]
        exact = [site for site in found if (site.module or "").partition(".")[2] == path]
        return [stack_of(site.stack) for site in exact or found]

    def _number(self, optimizer: Optimizer) -> int:
        """Return the optimizer's number, and give it the next free number if it is new."""
        for number, known in self._live():
            if known is optimizer:
                return number
        self._optimizers.append(weakref.ref(optimizer))
        return len(self._optimizers) - 1

    def _live(self) -> Iterator[tuple[int, Optimizer]]:
        for number, reference in enumerate(self._optimizers):
            if (optimizer := reference()) is not None:
                yield number, optimizer


def _stack_here() -> Stack:
    return stack_of(frames_of(here()))
