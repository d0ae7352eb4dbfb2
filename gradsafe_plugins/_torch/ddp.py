"""The insides of DistributedDataParallel, and the ways by which a program's own collectives leave Python."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any, Callable, Iterable, Iterator

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradsafe_plugins._torch import find
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.process_groups import default_group
from gradsafe_plugins.heap import family, instances_of
from gradsafe_plugins.replacements import Replacements

Wrapper = DistributedDataParallel

_SET_UP = "_ddp_init_helper"  # makes the reducer, also of a copied or unpickled wrapper
_PREPARE = "prepare_for_backward"
_FUNCTIONAL, _FUNCTIONAL_RESULT = "torch.distributed._functional_collectives", "_maybe_wrap_tensor"
# Of a process group's methods, without underscores.
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "reduce", "gather", "scatter", "broadcast", "send", "recv")
_BARRIERS = ("barrier", "monitored_barrier")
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


def wrap_collectives(replacements: Replacements, on_collective: Callable[[list[Tensor]], None]) -> None:
    """`on_collective` is given the tensors of each. A function ends in a group's method, however it was imported."""
    skip_code = find("torch._dynamo.eval_frame", "skip_code")

    def wrap(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def collective(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_traced() and replacements.live:
                is_statistics = _is_called_by(_SYNC_BATCH_NORM, sys._getframe(1))
                on_collective([] if is_statistics else list(_tensors_in((self, *args, *kwargs.values()))))
            return original(self, *args, **kwargs)

        # For a group written in Python, pybind takes this for an override, and calls it again unless it has the name.
        collective.__code__ = collective.__code__.replace(co_name=name)
        if skip_code is not None:
            skip_code(collective.__code__)
        replacements.replace(owner, name, collective)

    for kind in set(family(dist.ProcessGroup)):
        for name, value in list(vars(kind).items()):
            is_collective = name in _BARRIERS or name.replace("_", "").startswith(_COLLECTIVES)
            if is_collective and callable(value) and not isinstance(value, staticmethod):
                wrap(kind, name)
    # Functional collectives reach the group in C++, and then hand their result to this function.
    if hasattr(sys.modules.get(_FUNCTIONAL), _FUNCTIONAL_RESULT):
        wrap(sys.modules[_FUNCTIONAL], _FUNCTIONAL_RESULT)


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _is_called_by(module: str, frame: FrameType | None) -> bool:
    """Through any functions of torch.distributed."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == module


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
    functional = getattr(sys.modules.get(_FUNCTIONAL), "all_reduce", None)
    if functional is not None:
        missing |= {_FUNCTIONAL_RESULT} - _names_in(functional)
    if missing:
        raise AttributeError(f"torch.distributed no longer uses {', '.join(sorted(missing))}")
    replacements = Replacements()
    try:
        wrap_wrappers(replacements, lambda wrapper: None)
        wrap_reducers(replacements, lambda reducer: None)
    finally:
        replacements.restore()
