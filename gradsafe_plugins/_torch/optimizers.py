"""Where optimizers are made, stepped and cleared."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, Dict, Tuple

import torch
from torch.optim import Optimizer

from gradsafe_plugins._torch.compilers import call_after, call_before, is_traced
from gradsafe_plugins.heap import family
from gradsafe_plugins.replacements import Replacements

# Given the optimizer, its real step and that step's arguments (the optimizer first); must return the step's result.
StepHandler = Callable[[Optimizer, Callable[..., Any], Tuple[Any, ...], Dict[str, Any]], Any]

_SETUP = "_patch_step_function" if hasattr(Optimizer, "_patch_step_function") else "_hook_for_profile"


def is_set_up(optimizer: Optimizer) -> bool:
    """False for the wrappers that skip `Optimizer.__init__` and hand everything to an inner optimizer."""
    return "_zero_grad_profile_name" in vars(optimizer)


def _step_cell(kind: Any) -> types.CellType | None:
    """Where torch's profiling wrapper keeps the real step.

    A wrapper there is also met by references to `step` taken earlier, such as a learning-rate scheduler's,
    and none taken meanwhile keeps it. The optimizer itself is not touched.
    """
    function = kind.step
    while function is not None:
        code = getattr(function, "__code__", None)
        is_torchs = code and code.co_name == "wrapper" and code.co_filename == Optimizer.__init__.__code__.co_filename
        if code and is_torchs and "func" in code.co_freevars:
            cell: types.CellType = function.__closure__[code.co_freevars.index("func")]
            return cell
        function = getattr(function, "__wrapped__", None)
    return None


def wrap_steps(
    replacements: Replacements, handler: StepHandler, on_created: Callable[[Optimizer], None] | None = None
) -> None:
    wrapped: dict[int, object] = {}

    def wrap(kind: Any, required: bool) -> None:
        cell = _step_cell(kind)
        owner = kind if cell is None else cell
        if id(owner) in wrapped or (cell is None and not required):
            return
        wrapped[id(owner)] = owner
        original = kind.step if cell is None else cell.cell_contents

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not replacements.live:
                return original(*args, **kwargs)
            return handler(args[0], original, args, kwargs)

        replacements.replace(owner, "step" if cell is None else "cell_contents", step)

    def on_set_up(_: None, optimizer: Optimizer) -> None:
        wrap(type(optimizer), required=True)
        if on_created is not None:
            on_created(optimizer)

    for kind in family(Optimizer):
        wrap(kind, required=False)
    call_after(replacements, Optimizer, _SETUP, on_set_up)


def wrap_clears(replacements: Replacements, on_clear: Callable[[Any], None]) -> None:
    """`on_clear` is given the optimizer or module."""
    call_before(replacements, Optimizer, "zero_grad", on_clear)
    call_before(replacements, torch.nn.Module, "zero_grad", on_clear)


def wrap_swaps(replacements: Replacements, before: Callable[..., None]) -> None:
    """`before` is given the two tensors whose contents `swap_tensors` is about to exchange."""
    if hasattr(torch.utils, "swap_tensors"):
        call_before(replacements, torch.utils, "swap_tensors", before, count=2)
