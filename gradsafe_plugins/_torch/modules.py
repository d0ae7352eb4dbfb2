"""This module reads the private dictionaries of `nn.Module`, so that a search runs none of the program's code."""

from __future__ import annotations

import re
from types import CodeType
from typing import Any, Iterable, Iterator

from torch import Tensor, nn

# In a frame of this code, `self` is the running module. Reading a frame's variables is slow for each one that is
# unset, so the thin wrapper of torch 2.1 and later is preferred.
MODULE_CALL: CodeType = getattr(nn.Module, "_wrapped_call_impl", nn.Module.__call__).__code__
TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))  # every module has these


def children_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's children by name, even if its constructor has not run."""
    children = vars(module).get("_modules")
    return children if isinstance(children, dict) else {}


def modules_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield what `module.modules()` does, without calling a method that the program may have overridden."""
    pending, seen = [module], set()
    while pending:
        item = pending.pop()
        if item is not None and id(item) not in seen:
            seen.add(id(item))
            yield item
            pending += [child for _, child in vars(item).get("_modules", {}).items()][::-1]


def parameters_in(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's parameters without calling its methods. A shared parameter comes once for each owner."""
    return (parameter for member in modules_in(module) for parameter in own_parameters(member))


def own_parameters(module: nn.Module) -> Iterable[Tensor]:
    return [parameter for parameter in parameters_by_name(module).values() if parameter is not None]


def parameters_by_name(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters, of which some may be None. Use `get`: a subscript makes ZeRO-3 gather."""
    parameters = vars(module).get("_parameters", {})
    return parameters if isinstance(parameters, dict) else dict(parameters.items())  # ScriptModule


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return list(vars(module).get("_forward_hooks", {}).values())


def full_backward_hooks_of(module: nn.Module) -> list[Any]:
    """Return the hooks for which torch passes the module's inputs and outputs through a Function."""
    own = vars(module)
    hooks = own.get("_backward_hooks", {}) if own.get("_is_full_backward_hook") else {}
    return [*hooks.values(), *own.get("_backward_pre_hooks", {}).values()]


def own_state(module: nn.Module) -> dict[str, Any]:
    """Return a module's own attributes, parameters and buffers by name."""
    own = vars(module)
    return {**own, **dict(parameters_by_name(module).items()), **own.get("_buffers", {})}


def wrapped_module(module: nn.Module) -> nn.Module:
    """Return the program's own module from inside DDP, DataParallel, FSDP, `torch.compile` or a framework's wrapper."""
    is_wrapper = re.search(r"Parallel|^OptimizedModule$|^_FabricModule$|^DeepSpeedEngine$", type(module).__name__)
    children = list(children_of(module).values())
    return wrapped_module(children[0]) if is_wrapper and len(children) == 1 else module


def uncompiled(module: nn.Module) -> nn.Module:
    inner: nn.Module = getattr(module, "_orig_mod", module)
    return inner
