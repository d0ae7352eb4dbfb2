"""The insides of DistributedDataParallel."""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradsafe_plugins._torch import find
from gradsafe_plugins._torch.collectives import FUNCTIONAL, FUNCTIONAL_RESULT, Collective
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.process_groups import default_group
from gradsafe_plugins.heap import instances_of
from gradsafe_plugins.replacements import Replacements

Wrapper = DistributedDataParallel

_SET_UP = "_ddp_init_helper"  # makes the reducer, also of a copied or unpickled wrapper
_PREPARE = "prepare_for_backward"
_SYNC_BATCH_NORM = "torch.nn.modules._functions"


def existing_wrappers() -> list[Wrapper]:
    """The heap is searched only in a process that has other ranks."""
    if default_group() is None or dist.get_world_size() == 1:
        return []
    return [wrapper for wrapper in instances_of(Wrapper) if "reducer" in vars(wrapper)]


def wrap_wrappers(replacements: Replacements, on_made: Callable[[Wrapper], None]) -> None:
    _wrap_after(replacements, Wrapper, _SET_UP, on_made)


def _wrap_after(replacements: Replacements, kind: type, name: str, on_done: Callable[[Any], None]) -> None:
    """`on_done` is given the instance, once that method has returned."""
    original = getattr(kind, name)

    def wrapper(instance: object, *args: Any, **kwargs: Any) -> Any:
        result = original(instance, *args, **kwargs)
        if not is_traced() and replacements.live:
            on_done(instance)
        return result

    replacements.replace(kind, name, wrapper)


def has_other_ranks(wrapper: Wrapper) -> bool:
    return bool(wrapper.process_group.size() > 1)


def reduces_when_prepared(wrapper: Wrapper) -> bool:
    """Compiled autograd's reducer is written in Python, and is never prepared."""
    return dist.is_initialized() and not getattr(wrapper, "_use_python_reducer", False)


def reduced_parameters(wrapper: Wrapper) -> list[Tensor]:
    """All but those that the wrapper was told to ignore, under any of their names."""
    names = {name.lstrip(".") for name in wrapper.parameters_to_ignore}
    ignored = {
        id(parameter)
        for path, module in wrapper.module.named_modules()
        for name, parameter in module.named_parameters(prefix=path, recurse=False)
        if name in names
    }
    return [parameter for parameter in wrapper.module.parameters() if id(parameter) not in ignored]


def is_under_no_sync(wrapper: Wrapper) -> bool:
    return not wrapper.require_backward_grad_sync


def wrap_reducers(replacements: Replacements, on_prepared: Callable[[object], None]) -> None:
    """A backward is reduced only if the reducer was prepared for it, which frameworks also do outside `forward`."""
    _wrap_after(replacements, find("torch.distributed", "Reducer"), _PREPARE, on_prepared)


def collectives_so_far(wrapper: Wrapper) -> int:
    """By any way, in the wrapper's group. Always 0 where the backend does not count them."""
    group: Any = wrapper.process_group
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def is_for_statistics(collective: Collective) -> bool:
    """Whether SyncBatchNorm has called it."""
    frame = collective.caller()
    return frame is not None and frame.f_globals.get("__name__") == _SYNC_BATCH_NORM


def _names_in(*functions: object) -> set[str]:
    codes = (inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(function))
    return {name for code in codes for name in code.co_names}


def probe() -> None:
    """Reads torch's code, since a process group cannot be made for a trial."""
    if not dist.is_available():
        return
    expected = {_SET_UP, _PREPARE, "reducer", "process_group", "parameters_to_ignore", "require_backward_grad_sync"}
    missing = expected - _names_in(*vars(Wrapper).values())
    missing |= {"allreduce"} - _names_in(dist.all_reduce)
    functional = getattr(sys.modules.get(FUNCTIONAL), "all_reduce", None)
    if functional is not None:
        missing |= {FUNCTIONAL_RESULT} - _names_in(functional)
    if missing:
        raise AttributeError(f"torch.distributed no longer uses {', '.join(sorted(missing))}")
    replacements = Replacements()
    try:
        wrap_wrappers(replacements, lambda wrapper: None)
        wrap_reducers(replacements, lambda reducer: None)
    finally:
        replacements.restore()
