"""This module finds the source of the loss that the latest backward was given, also where a framework made that call.

graph_cuts.py follows the source back from there.
"""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any, Iterator, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import locals_of
from gradsafe_plugins._torch.modules import wrapped_module
from gradsafe_plugins.source.named_values import UNKNOWN, attribute_of, function_in
from gradsafe_plugins.source.places import is_user_frame
from gradsafe_plugins.source.scopes import Expression, Keys, Scope
from gradsafe_plugins.source.syntax import last_name

_BACKWARDS = ("backward", "manual_backward", "grad", "update_params")
# Lightning, transformers, mmcv and MMEngine get a loss through these methods, and pass them the arguments below.
_STEPS = ("training_step", "compute_loss", "train_step", "forward")
_FOR_A_LOSS = {"mode": "loss", "return_loss": True, "return_outputs": False}


def losses_in(scopes: Sequence[Scope], frames: Sequence[FrameType]) -> Iterator[tuple[Expression | Scope, Keys]]:
    """Yield the expression that holds the loss, and then the methods that may have returned it to a framework."""
    call = next((call for scope in scopes for call in _backward_calls(scope)), None)
    if call is not None:
        yield _differentiated(call), ()
    holders = (locals_of(frame).get("self", UNKNOWN) for frame in frames if not is_user_frame(frame))
    for holder in holders:
        model = holder if issubclass(type(holder), nn.Module) else attribute_of(holder, "model")
        if issubclass(type(model), nn.Module):
            yield from ((scope, ("loss",)) for scope in _steps_of(holder, wrapped_module(model)))
            break


def optimizer_that_follows(scopes: Sequence[Scope]) -> Optimizer | None:
    """Return the optimizer whose step comes first after the running backward, in the source."""
    for scope in scopes:
        start = scope.statements.index(scope.current) if scope.current in scope.statements else len(scope.statements)
        for statement in scope.statements[start + 1 :]:
            if statement.mentions("^step$"):
                values = (scope.latest_of(part) for part in statement.parts)
                return next((value for value in values if issubclass(type(value), Optimizer)), None)
            if statement.mentions("^backward$"):
                return None
    return None


def argument_of(call: Expression, position: int, *names: str) -> Expression | None:
    given = [
        *call.node.args[position : position + 1],
        *(item.value for item in call.node.keywords if item.arg in names),
    ]
    return call.at(given[0]) if given else None


def _backward_calls(scope: Scope) -> Iterator[Expression]:
    """Yield the calls of backward that have run, the latest first."""
    for call in reversed(list(scope.calls_so_far(depth=1))):
        if last_name(call.node) in _BACKWARDS and (call.node.args or isinstance(call.node.func, ast.Attribute)):
            yield call


def _differentiated(call: Expression) -> Expression:
    """Return the expression for the loss in a call such as `loss.backward()` or `accelerator.backward(loss)`."""
    function = call.node.func
    given = argument_of(call, 0, "loss", "tensors", "outputs")
    if not isinstance(function, ast.Attribute):
        return given or call
    receiver = call.at(function.value)
    is_tensor = receiver.value() is UNKNOWN or issubclass(type(receiver.value()), Tensor)
    return receiver if given is None or (is_tensor and function.attr == "backward") else given


def _steps_of(holder: Any, model: nn.Module) -> Iterator[Scope]:
    for name in _STEPS:
        function, receiver = function_in(attribute_of(holder if name == "compute_loss" else model, name))
        if function is not None:
            scope = Scope.of_call(function, None, receiver)
            scope.arguments.update({**_FOR_A_LOSS, "model": model})
            yield scope
            if name != "train_step":  # a framework's own `train_step` only calls the model, so go on to `forward`
                return
