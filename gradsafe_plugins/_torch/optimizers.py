"""Where optimizers are made, stepped and cleared."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, Callable, Dict, Tuple

import torch
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import family, instances_of
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.compilers import call_after, call_before, is_traced

# Given the optimizer, its real step and that step's arguments (the optimizer first); must return the step's result.
StepHandler = Callable[[Optimizer, Callable[..., Any], Tuple[Any, ...], Dict[str, Any]], Any]

_SETUP = "_patch_step_function" if hasattr(Optimizer, "_patch_step_function") else "_hook_for_profile"
# In these releases the first `torch.compile` takes torch's own wrapper off each `step`, and ours with it.
_DYNAMO_UNWRAPS = (2, 0) <= RELEASE <= (2, 2)


def is_set_up(optimizer: Optimizer) -> bool:
    """False for the wrappers that skip `Optimizer.__init__` and hand everything to an inner optimizer."""
    return "_zero_grad_profile_name" in vars(optimizer)


def _cell_of_func(function: Any) -> types.CellType | None:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get("func")


def _step_cell(kind: Any) -> types.CellType | None:
    """Where torch's profiling wrapper keeps the real step.

    A wrapper there is also met by references to `step` taken earlier, such as a learning-rate scheduler's,
    and none taken meanwhile keeps it. The optimizer itself is not touched.
    """
    function = kind.step
    while function is not None:
        code = getattr(function, "__code__", None)
        is_torchs = code and code.co_name == "wrapper" and code.co_filename == Optimizer.__init__.__code__.co_filename
        if is_torchs and (cell := _cell_of_func(function)):
            return cell
        function = getattr(function, "__wrapped__", None)
    return None


def wrap_steps(
    replacements: Replacements, handler: StepHandler, on_created: Callable[[Optimizer], object] | None = None
) -> None:
    ours: dict[int, object] = {}  # the wrappers, by id

    def wrap(owner: Any, name: str) -> None:
        original = getattr(owner, name)
        if id(inspect.unwrap(original, stop=lambda function: id(function) in ours)) in ours:
            return

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not replacements.live:
                return original(*args, **kwargs)
            return handler(args[0], original, args, kwargs)

        ours[id(step)] = step
        replacements.replace(owner, name, step)

    def wrap_class(kind: Any, is_in_use: bool) -> None:
        cell = _step_cell(kind)
        if cell is not None:
            wrap(cell, "cell_contents")
        elif is_in_use:
            wrap(kind, "step")

    def wrap_classes(*_: object) -> None:
        for kind in family(Optimizer):
            wrap_class(kind, _was_unwrapped(kind))

    def on_set_up(_: None, optimizer: Optimizer) -> None:
        wrap_class(type(optimizer), is_in_use=True)
        if on_created is not None:
            on_created(optimizer)

    for cell in _cells_of_schedulers():
        wrap(cell, "cell_contents")
    wrap_classes()
    call_after(replacements, Optimizer, _SETUP, on_set_up)
    if _DYNAMO_UNWRAPS:
        call_after(replacements, find("torch._dynamo.eval_frame", "TorchPatcher"), "patch", wrap_classes)


def _was_unwrapped(kind: Any) -> bool:
    return _DYNAMO_UNWRAPS and hasattr(kind.step, "hooked") and _step_cell(kind) is None


def _cells_of_schedulers() -> list[types.CellType]:
    """A learning-rate scheduler gives its optimizer a `step` of its own, which calls the one that it found."""
    optimizers = instances_of(Optimizer) if _was_unwrapped(Optimizer) else ()
    steps = (vars(optimizer).get("step") for optimizer in optimizers if _was_unwrapped(type(optimizer)))
    return [cell for step in steps if hasattr(step, "_with_counter") and (cell := _cell_of_func(step))]


def wrap_clears(replacements: Replacements, on_clear: Callable[[Any], None]) -> None:
    """`on_clear` is given the optimizer or module."""
    # In torch 2.0, the first `torch.compile` gives each of torch's optimizers a `zero_grad` of its own.
    copies = [kind for kind in family(Optimizer) if "zero_grad" in vars(kind) and _was_unwrapped(Optimizer)]
    for kind in {Optimizer, *(kind for kind in copies if kind.__module__.startswith("torch.optim."))}:
        call_before(replacements, kind, "zero_grad", on_clear)
    call_before(replacements, torch.nn.Module, "zero_grad", on_clear)


def wrap_swaps(replacements: Replacements, before: Callable[..., None]) -> None:
    """`before` is given the two tensors whose contents `swap_tensors` is about to exchange."""
    if hasattr(torch.utils, "swap_tensors"):
        call_before(replacements, torch.utils, "swap_tensors", before, count=2)
