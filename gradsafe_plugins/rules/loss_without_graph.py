"""The rule `loss-without-graph` finds the line at which a loss lost its connection to the weights."""

from __future__ import annotations

import inspect
import itertools
import traceback
from dataclasses import replace
from operator import attrgetter
from types import FrameType
from typing import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import instances_of, locals_of
from gradsafe_plugins._torch.modules import own_parameters, parameters_in
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.rules.cut_graphs import CUT_TEXTS, cuts_to_report, leading_to, other_lines
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step, listed
from gradsafe_plugins.rules.torch_errors import find_error
from gradsafe_plugins.source.cutting_calls import Cause, grad_switch, switches_grad_off
from gradsafe_plugins.source.graph_cuts import Cut, CutFinder
from gradsafe_plugins.source.losses import losses_in, optimizer_that_follows
from gradsafe_plugins.source.module_changes import checkpoints_line, lines_that_froze
from gradsafe_plugins.source.places import Place
from gradsafe_plugins.source.scopes import Expression, Scope
from gradsafe_plugins.source.syntax import last_name

_NO_GRADIENTS = "No inf checks were recorded"
_ONLY_HIDES = ". Making the loss require grad only hides PyTorch's error, and trains nothing"
_UNFREEZE = (
    "do not freeze the layers that should train, and check that the forward calls them (peft needs `is_trainable=True` "
    "and `inference_mode=False`). If you want an input's gradient, make that input require grad before the forward"
)
# Each of these is a cause and its advice.
_GRAD_IS_OFF = (
    "the backward was called with gradients disabled, or in inference mode",
    "run the forward, the loss and the backward under `with torch.enable_grad():`. That does not undo "
    "inference mode, so Lightning's `validate` and `test` also need `Trainer(inference_mode=False)`",
)
_CHECKPOINT = (
    "no input of this line's reentrant checkpoint requires grad, so the weights inside it get no gradient",
    "pass `use_reentrant=False` to the checkpoint. In transformers, "
    '`gradient_checkpointing_kwargs={"use_reentrant": False}` does that, or use `enable_input_require_grads()`',
)
_CONSTANT = (
    "it is the constant zero that this line makes, with nothing added to it",
    "skip the backward and the step for such a batch, or use `prediction.sum() * 0`, which keeps the graph. "
    "Under DDP, use the second, since every rank must run the backward",
)
_PLAIN_TENSORS = (
    "this optimizer holds only plain tensors, which do not require grad",
    "make each an `nn.Parameter`, and give that to both the forward and the optimizer",
)
_MADE_LATER = (
    "{stepped} has no gradient to unscale: the layer that got the gradient is made here, after the optimizer",
    "create {stepped} after the last change to the model",
)
_NOTHING_TO_UNSCALE = (
    "{stepped} has no gradient to unscale, and gradsafe found no line that cuts the graph",
    "call `zero_grad()`, `backward()` and `step()` in that order, and check that {stepped} holds the model's tensors",
)
_UNSEEN = (
    "gradsafe found no line that cuts it",
    "print `grad_fn` along the forward: the graph ends at the first tensor that has none",
)


class LossWithoutGraph(Rule):
    """This rule reads the source once PyTorch has raised, or once an optimizer steps that no backward has reached."""

    def setup(self) -> None:
        self._latest: Backward | None = None
        self._grad_was_off = False
        self._warnings: WeakKeyDictionary[OptimizerInfo, Fault] = WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> None:
        self._latest, self._grad_was_off = backward, not torch.is_grad_enabled() or torch.is_inference_mode_enabled()

    def before_step(self, step: Step, now: RunState) -> Faults:
        """Warn only at the step, since a backward that reaches no weight may be for an input or a pipeline stage."""
        optimizer, backward = step.optimizer, self._latest
        if optimizer.got_gradient or backward is None or backward.receivers or not backward.accumulates:
            return ()
        if optimizer.hides_gradients or optimizer.may_need_no_gradient:
            return ()
        if any(parameter.grad is not None for parameter in optimizer.parameters()):
            return ()
        if optimizer not in self._warnings:
            fault = self._explain(list(traceback.walk_stack(inspect.currentframe())), optimizer)
            self._warnings[optimizer] = replace(fault, advice=fault.advice + _ONLY_HIDES, only_warns=True)
        fault, overruled = self._warnings[optimizer], [("step-without-gradient", step.place)]
        return [replace(fault, optimizers={"stepped": optimizer}, overrules=overruled)] if fault.culprit else ()

    def at_error(self, error: BaseException) -> Faults:
        if raised := find_error(error, r"element \d+ of tensors does not require grad"):
            is_zero = any(map(_is_zero, raised.given_to_autograd("tensors")))
            fault = self._explain(raised.frames, None, raised.given_to_autograd("inputs"), is_zero)
        elif (raised := find_error(error, _NO_GRADIENTS, AssertionError)) and (found := raised.variables(Optimizer)):
            info = self.gradients.info(found[0])
            is_zero = any(_is_zero(locals_of(frame).get("loss")) for frame, _ in raised.frames)
            fault = replace(self._explain(raised.frames, info, is_zero=is_zero), optimizers={"stepped": info})
            if fault.culprit is None:
                fault.culprit = self._layer_made_after(info)
                fault.message, fault.advice = _MADE_LATER if fault.culprit else _NOTHING_TO_UNSCALE
        else:
            return ()
        return [replace(fault, stops=True, stock_raises=True)]

    def _explain(
        self,
        frames: list[tuple[FrameType, int]],
        info: OptimizerInfo | None,
        inputs: Sequence[Tensor] = (),
        is_zero: bool = False,
    ) -> Fault:
        """Look for a cut between the loss and the backward's targets: its `inputs`, or the optimizer's parameters."""
        fact = "the backward reached no parameter of {stepped}" if info else "the loss has no graph"
        scopes = Scope.of_frames(frames)
        if info is None and not inputs and (following := optimizer_that_follows(scopes)):
            info = self.gradients.info(following)
        sources = list(inputs) or (info.parameters() if info else [])
        tests = [leading_to(sources)] if sources else [leading_to(self._optimized()), attrgetter("requires_grad")]
        cuts: list[Cut] = []
        for test, (start, keys) in itertools.product(tests, losses_in(scopes, [frame for frame, _ in frames])):
            found = CutFinder(test).cuts_before(start, keys)
            found = [cut for cut in found if is_zero or cut.cause is not Cause.CONSTANT]
            cuts = found or cuts
            if any(cut.cause not in (Cause.UNSEEN, Cause.FROZEN) for cut in found):
                break
        places, cause, advice = self._diagnose(cuts, scopes, info)
        origin = None if places else next((cut.place for cut in cuts if cut.cause is Cause.UNSEEN), None)
        culprit, message = next(iter(places), None), f"{fact}: {cause}"
        return Fault(self, culprit, message, advice, victims=other_lines(places), backward=self._latest, origin=origin)

    def _diagnose(
        self, cuts: list[Cut], scopes: list[Scope], info: OptimizerInfo | None
    ) -> tuple[Sequence[Place | None], str, str]:
        """Return the lines, the cause and the advice of the most certain explanation."""
        seen = cuts_to_report(cuts)
        if seen and seen[0].is_sure and (seen[0].cause is Cause.NO_GRAD or not self._grad_was_off):
            return [cut.place for cut in seen], *CUT_TEXTS[seen[0].cause]
        if self._grad_was_off:
            return [switch.place for switch in _grad_switches(scopes)][:1], *_GRAD_IS_OFF
        if zeros := [cut.place for cut in cuts if cut.cause is Cause.CONSTANT]:
            return zeros, *_CONSTANT
        for module, place, _ in self.loop.wiring.checkpointed():
            if any(parameter.requires_grad for parameter in parameters_in(module)):
                return [checkpoints_line(place, scopes)], *_CHECKPOINT
        if seen:
            return [cut.place for cut in seen], *CUT_TEXTS[seen[0].cause]
        is_plain = info and all(type(item) is Tensor and not item.requires_grad for item in info.parameters())
        if info and is_plain and self._latest and self._latest.failure:
            return [info.created], *_PLAIN_TENSORS
        frozen = [cut.module for cut in cuts if cut.module is not None and not cut.seems_meant]
        if frozen and all(cut.cause is not Cause.UNSEEN for cut in cuts):
            parameters = {id(parameter) for module in frozen for parameter in parameters_in(module)}
            lines = lines_that_froze(parameters.intersection(map(id, self._optimized())) or parameters, scopes)
            names = listed(list(dict.fromkeys(map(self.loop.wiring.name_of, frozen))))
            return [line.place for line in lines], f"every layer on the way to it is frozen ({names})", _UNFREEZE
        return [], *_UNSEEN

    def _optimized(self) -> list[Tensor]:
        return [parameter for info in list(self.gradients.optimizers.values()) for parameter in info.parameters()]

    def _layer_made_after(self, optimizer: OptimizerInfo) -> Place | None:
        """Return the line that made a layer which got the gradient, if the optimizer is older."""
        layers = (item for item in instances_of(nn.Module) if any(it.grad is not None for it in own_parameters(item)))
        return next(filter(None, (self.loop.wiring.made_after(layer, optimizer.number) for layer in layers)), None)


def _is_zero(loss: object) -> bool:
    return isinstance(loss, Tensor) and loss.numel() == 1 and not loss.any()


def _grad_switches(scopes: list[Scope]) -> Iterator[Expression]:
    """Yield the blocks and decorators around the backward that disable gradients, and then the bare calls that do."""
    for scope in scopes:
        if switch := scope.current and grad_switch(Expression(scope.current.node, scope.current, scope)):
            yield switch[0]
    for scope in scopes:
        for call in reversed(list(scope.calls_so_far(depth=2))):
            if last_name(call.node) == "set_grad_enabled" and call.statement.is_call_of("set_grad_enabled"):
                if switches_grad_off(call) is False:
                    return
                yield call
