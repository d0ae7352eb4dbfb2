"""Taps on optimizers: their creation, their steps and their clears."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any, Callable, Dict, Tuple

import torch
from torch.optim import Optimizer

from gradsafe_plugins.observe.census import family, instances_of
from gradsafe_plugins.observe.compilers import is_traced
from gradsafe_plugins.observe.patches import Patches

# Given the optimizer, its real step and that step's arguments (the optimizer first); must return the step's result.
StepHandler = Callable[[Optimizer, Callable[..., Any], Tuple[Any, ...], Dict[str, Any]], Any]

_SETUP = "_patch_step_function" if hasattr(Optimizer, "_patch_step_function") else "_hook_for_profile"


def existing_optimizers() -> list[Optimizer]:
    """Without the wrappers that skip `Optimizer.__init__`: their inner optimizer is found."""
    return [item for item in instances_of(Optimizer) if "_zero_grad_profile_name" in vars(item)]


def _step_cell(kind: Any) -> types.CellType | None:
    """Where torch's profiling wrapper keeps the real step.

    A tap there is also met by references to `step` taken earlier, such as a learning-rate scheduler's,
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


def tap_steps(patches: Patches, handler: StepHandler, on_created: Callable[[Optimizer], None] | None = None) -> None:
    tapped: dict[int, object] = {}

    def tap(kind: Any, required: bool) -> None:
        cell = _step_cell(kind)
        owner = kind if cell is None else cell
        if id(owner) in tapped or (cell is None and not required):
            return
        tapped[id(owner)] = owner
        original = kind.step if cell is None else cell.cell_contents

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not patches.live:
                return original(*args, **kwargs)
            return handler(args[0], original, args, kwargs)

        patches.replace(owner, "step" if cell is None else "cell_contents", step)

    set_up = getattr(Optimizer, _SETUP)

    @functools.wraps(set_up)
    def on_set_up(optimizer: Optimizer) -> None:
        set_up(optimizer)
        if not is_traced() and patches.live:
            tap(type(optimizer), required=True)
            if on_created is not None:
                on_created(optimizer)

    for kind in family(Optimizer):
        tap(kind, required=False)
    patches.replace(Optimizer, _SETUP, on_set_up)


def tap_clears(patches: Patches, on_clear: Callable[[Any], None]) -> None:
    """`on_clear` is given the optimizer or module."""

    def tap(owner: Any) -> None:
        original = owner.zero_grad

        @functools.wraps(original)
        def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_traced() and patches.live:
                on_clear(self)
            return original(self, *args, **kwargs)

        patches.replace(owner, "zero_grad", zero_grad)

    tap(Optimizer)
    tap(torch.nn.Module)


def tap_scaler(patches: Patches, handler: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """`handler` is given the optimizer and a function that runs an enabled GradScaler's step."""
    module = sys.modules.get("torch.amp.grad_scaler") or sys.modules["torch.cuda.amp.grad_scaler"]
    original = module.GradScaler.step

    @functools.wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not patches.live or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        return handler(optimizer, lambda: original(scaler, optimizer, *args, **kwargs))

    patches.replace(module.GradScaler, "step", step)
