"""This module wraps the creation, `step` and `zero_grad` of every optimizer, for session/ and for fix/."""

from __future__ import annotations

import inspect
import types
from typing import Any, Callable, Dict, Tuple

import torch
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import family, instances_of
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.compilers import call_after, call_before, is_traced

# A handler is given the optimizer, its real step and the arguments (the optimizer first), and returns the result.
StepHandler = Callable[[Optimizer, Callable[..., Any], Tuple[Any, ...], Dict[str, Any]], Any]

# `Optimizer.__init__` calls this method, which torch 1 names `_hook_for_profile`.
_SETUP = "_patch_step_function" if hasattr(Optimizer, "_patch_step_function") else "_hook_for_profile"
# In torch 2.0 to 2.2, the first `torch.compile` takes torch's own wrapper off each `step`, and ours with it.
_DYNAMO_UNWRAPS = (2, 0) <= RELEASE <= (2, 2)


def is_set_up(optimizer: Optimizer) -> bool:
    """Return whether `Optimizer.__init__` ran. Wrappers that hand everything to an inner optimizer skip it."""
    return "_zero_grad_profile_name" in vars(optimizer)


def _cell_of_func(function: Any) -> types.CellType | None:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get("func")


def _step_cell(kind: Any) -> types.CellType | None:
    """Return the closure cell in which torch's profiling wrapper keeps the real step.

    A wrapper in that cell is also reached through earlier references to `step`, such as a learning-rate scheduler's,
    and no reference keeps it once it is removed. The optimizer itself is not touched.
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
    """Hand each step of any optimizer to `handler`, and each new optimizer to `on_created`."""
    ours: dict[int, object] = {}  # the wrappers, by id

    def step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return handler(args[0], original, args, kwargs)

    def wrap(owner: Any, name: str) -> None:
        if id(inspect.unwrap(getattr(owner, name), stop=lambda function: id(function) in ours)) not in ours:
            replacements.wrap(owner, name, step, unless=is_traced)
            ours[id(getattr(owner, name))] = getattr(owner, name)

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
    """Return the cells in which learning-rate schedulers keep a `step` that torch 2.0 to 2.2 has unwrapped."""
    optimizers = instances_of(Optimizer) if _was_unwrapped(Optimizer) else ()
    steps = (vars(optimizer).get("step") for optimizer in optimizers if _was_unwrapped(type(optimizer)))
    return [cell for step in steps if hasattr(step, "_with_counter") and (cell := _cell_of_func(step))]


def wrap_clears(replacements: Replacements, on_clear: Callable[[Any], None]) -> None:
    """Call `on_clear` with each optimizer or module whose `zero_grad` is about to run."""
    # In torch 2.0, the first `torch.compile` gives each of torch's optimizers a `zero_grad` of its own.
    copies = [kind for kind in family(Optimizer) if "zero_grad" in vars(kind) and _was_unwrapped(Optimizer)]
    for kind in {Optimizer, *(kind for kind in copies if kind.__module__.startswith("torch.optim."))}:
        call_before(replacements, kind, "zero_grad", on_clear)
    call_before(replacements, torch.nn.Module, "zero_grad", on_clear)


def wrap_swaps(replacements: Replacements, before: Callable[..., None]) -> None:
    """Call `before` with the two tensors whose contents `swap_tensors` is about to exchange."""
    if hasattr(torch.utils, "swap_tensors"):  # torch 2.1 lacks it
        call_before(replacements, torch.utils, "swap_tensors", before, count=2)
