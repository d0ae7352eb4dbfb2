"""A loss has no graph that leads to the weights, so torch raised, or the backward reached none of them."""

from __future__ import annotations

import inspect
import itertools
import weakref
from dataclasses import replace
from operator import attrgetter
from types import FrameType
from typing import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import instances_of, locals_of
from gradsafe_plugins._torch.modules import own_parameters, parameters_in
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.rules.cut_graphs import EXPLANATIONS, leading_to, other_lines, seen_cuts
from gradsafe_plugins.rules.refusals import refusal_in
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step, listed
from gradsafe_plugins.source.cutting_calls import Cause, grad_switch, switches_grad_off
from gradsafe_plugins.source.graph_cuts import Cut, CutFinder
from gradsafe_plugins.source.losses import losses_in, optimizer_that_follows
from gradsafe_plugins.source.module_changes import checkpoints_line, lines_that_froze
from gradsafe_plugins.source.places import Place
from gradsafe_plugins.source.scopes import Expression, Scope
from gradsafe_plugins.source.syntax import last_name

_NO_GRAPH = r"element \d+ of tensors does not require grad"
_NO_GRADIENTS = "No inf checks were recorded"
_HAS_NONE = "the loss has no graph"
_REACHES_NONE = "the backward reached no parameter of {stepped}"
_LEAF = ". Making the loss require grad hides PyTorch's error, and trains nothing"
_GRAD_IS_OFF = "the backward was called with grad switched off, or in inference mode"
_SWITCH_ON = (
    "run the forward, the loss and the backward under `with torch.enable_grad():`. That does not undo "
    "inference mode, so Lightning's `validate` and `test` also need `Trainer(inference_mode=False)`"
)
_CHECKPOINT = "this line's reentrant checkpoint has no input that needs gradient, so it leaves out the weights inside"
_NOT_REENTRANT = (
    "pass `use_reentrant=False` to the checkpoint. In transformers, "
    '`gradient_checkpointing_kwargs={"use_reentrant": False}` does that. '
    "`model.enable_input_require_grads()` works too"
)
_UNFREEZE = (
    "leave the layers that should train out of the freezing, and check that the forward calls them (peft needs "
    "`is_trainable=True` and `inference_mode=False`). "
    "If it is an input that needs gradient, ask for that on the input, before the forward"
)
_CONSTANT = "it is the constant zero that this line makes, with nothing added to it"
_SKIP_THE_BATCH = (
    "skip the backward and the step for such a batch, or use `prediction.sum() * 0`, which keeps the graph. "
    "Under DDP, only the second keeps the ranks together"
)
_PLAIN_TENSORS = (
    "this optimizer holds only plain tensors, which need no gradient",
    "make each an `nn.Parameter`, and give that to both the forward and the optimizer",
)
_MADE_LATER = (
    "{stepped} has no gradient to unscale: the layer that got it is made here, after the optimizer",
    "make {stepped} after the model's last change",
)
_NOTHING_TO_UNSCALE = (
    "{stepped} has no gradient to unscale, and the source shows no line that cuts the graph",
    "keep the order: clear, backward, step. Check that {stepped} holds the tensors that the forward uses",
)
_UNSEEN = "the source does not show where it ends"
_BISECT = "print `grad_fn` along the forward: the graph ends at the first tensor that has none"


class LossWithoutGraph(Rule):
    """Reads the source after the fault. A healthy run pays for a look at one flag."""

    def setup(self) -> None:
        self._latest: Backward | None = None
        self._grad_was_off = False
        self._verdicts: weakref.WeakKeyDictionary[OptimizerInfo, Fault | None] = weakref.WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        self._latest, self._grad_was_off = backward, not torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        return ()

    def before_step(self, step: Step, now: RunState) -> Faults:
        """A backward that serves an input, or one stage of a pipeline, is followed by one that reaches the weights."""
        optimizer, backward = step.optimizer, self._latest
        if optimizer.got_gradient or backward is None or backward.receivers or not backward.accumulates:
            return ()
        if optimizer.hides_gradients or optimizer.may_need_no_gradient:
            return ()
        if any(parameter.grad is not None for parameter in optimizer.parameters()):
            return ()
        if optimizer not in self._verdicts:
            fault = self._explain(_REACHES_NONE, [(frame, frame.f_lineno) for frame in _running_frames()], optimizer)
            self._verdicts[optimizer] = replace(fault, advice=fault.advice + _LEAF) if fault.culprit else None
        verdict, overruled = self._verdicts[optimizer], [("step-without-gradient", step.place)]
        if verdict is None:
            return ()
        return [replace(verdict, optimizers={"stepped": optimizer}, overrules=overruled, only_warns=True)]

    def at_error(self, error: BaseException) -> Faults:
        if refusal := refusal_in(error, _NO_GRAPH):
            is_zero = any(map(_is_zero, refusal.given_to_autograd("tensors")))
            fault = self._explain(_HAS_NONE, refusal.passed, None, refusal.given_to_autograd("inputs"), is_zero)
        elif (refusal := refusal_in(error, _NO_GRADIENTS, AssertionError)) and (found := refusal.variables(Optimizer)):
            info = self.gradients.info(found[0])
            is_zero = any(_is_zero(locals_of(frame).get("loss")) for frame, _ in refusal.passed)
            fault = self._explain(_REACHES_NONE, refusal.passed, info, is_zero=is_zero)
            fault.optimizers = {"stepped": info}
            if fault.culprit is None:
                fault.culprit = self._layer_made_after(info)
                fault.message, fault.advice = _MADE_LATER if fault.culprit else _NOTHING_TO_UNSCALE
        else:
            return ()
        return [replace(fault, stops=True, stock_raises=True)]

    def _explain(
        self,
        fact: str,
        frames: Sequence[tuple[FrameType, int]],
        optimizer: OptimizerInfo | None,
        inputs: Sequence[Tensor] = (),
        is_zero: bool = False,
    ) -> Fault:
        """Only a cut on the way from what the backward is for can be to blame: its inputs, or else its optimizer's."""
        scopes = Scope.of_frames(frames)
        if optimizer is None and not inputs and (following := optimizer_that_follows(scopes)):
            optimizer = self.gradients.info(following)
        sources = list(inputs) or (optimizer.parameters() if optimizer else [])
        tests = [leading_to(sources)] if sources else [leading_to(self._optimized()), attrgetter("requires_grad")]
        cuts: list[Cut] = []
        for test, (start, keys) in itertools.product(tests, losses_in(scopes, [frame for frame, _ in frames])):
            found = CutFinder(test).cuts_before(start, keys)
            found = [cut for cut in found if is_zero or cut.cause is not Cause.CONSTANT]
            cuts = found or cuts
            if any(cut.cause not in (Cause.UNSEEN, Cause.FROZEN) for cut in found):
                break
        places, cause, advice = next(self._causes(cuts, scopes, optimizer))
        unseen = next((cut.place for cut in cuts if cut.cause is Cause.UNSEEN), None)
        return Fault(
            self,
            next(iter(places), None),
            f"{fact}: {cause}",
            advice,
            victims=other_lines(places),
            backward=self._latest,
            origin=None if places else unseen,
        )

    def _causes(
        self, cuts: list[Cut], scopes: list[Scope], optimizer: OptimizerInfo | None
    ) -> Iterator[tuple[Sequence[Place | None], str, str]]:
        """Yield the lines, the cause and the cure of each explanation, the most certain first."""
        seen = seen_cuts(cuts)
        if seen and seen[0].is_sure and (seen[0].cause is Cause.NO_GRAD or not self._grad_was_off):
            yield [cut.place for cut in seen], *EXPLANATIONS[seen[0].cause]
        if self._grad_was_off:
            yield [switch.place for switch in _switches(scopes)][:1], _GRAD_IS_OFF, _SWITCH_ON
        if zeros := [cut.place for cut in cuts if cut.cause is Cause.CONSTANT]:
            yield zeros, _CONSTANT, _SKIP_THE_BATCH
        checkpoints = self.loop.wiring.checkpointed()
        places = [place for held, place, _ in checkpoints if any(item.requires_grad for item in parameters_in(held))]
        if places:
            yield [checkpoints_line(places[0], scopes)], _CHECKPOINT, _NOT_REENTRANT
        if seen:
            yield [cut.place for cut in seen], *EXPLANATIONS[seen[0].cause]
        is_plain = optimizer and all(type(item) is Tensor and not item.requires_grad for item in optimizer.parameters())
        if optimizer and is_plain and self._latest and self._latest.failure:
            yield [optimizer.created], *_PLAIN_TENSORS
        frozen = [cut.module for cut in cuts if cut.module is not None and not cut.seems_meant]
        if frozen and all(cut.cause is not Cause.UNSEEN for cut in cuts):
            parameters = {id(parameter) for module in frozen for parameter in parameters_in(module)}
            lines = lines_that_froze(parameters.intersection(map(id, self._optimized())) or parameters, scopes)
            names = listed(list(dict.fromkeys(map(self.loop.wiring.name_of, frozen))))
            yield [line.place for line in lines], f"every layer on the way to it is frozen ({names})", _UNFREEZE
        yield [], _UNSEEN, _BISECT

    def _optimized(self) -> list[Tensor]:
        return [parameter for info in list(self.gradients.optimizers.values()) for parameter in info.parameters()]

    def _layer_made_after(self, optimizer: OptimizerInfo) -> Place | None:
        """Return the line that made a layer which got the gradient, if the optimizer is older."""
        layers = (item for item in instances_of(nn.Module) if any(it.grad is not None for it in own_parameters(item)))
        return next(filter(None, (self.loop.wiring.made_after(layer, optimizer.number) for layer in layers)), None)


def _is_zero(loss: object) -> bool:
    return isinstance(loss, Tensor) and loss.numel() == 1 and not loss.any()


def _running_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def _switches(scopes: list[Scope]) -> Iterator[Expression]:
    """Yield the blocks and decorators around the backward that switch grad off, and then the bare calls that do."""
    for scope in scopes:
        switch = scope.current and grad_switch(Expression(scope.current.node, scope.current, scope))
        if switch:
            yield switch[0]
    for scope in scopes:
        for call in reversed(list(scope.calls_so_far(depth=2))):
            if last_name(call.node) == "set_grad_enabled" and call.statement.is_call_of("set_grad_enabled"):
                if switches_grad_off(call) is False:
                    return
                yield call
