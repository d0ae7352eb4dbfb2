"""The insides of DistributedDataParallel."""

from __future__ import annotations

import inspect
import re
import sys
from typing import Any, Callable, Iterable

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradsafe_plugins._python.heap import instances_of
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find
from gradsafe_plugins._torch.collectives import FUNCTIONAL, FUNCTIONAL_RESULT, Collective
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.process_groups import default_group

Wrapper = DistributedDataParallel

_SET_UP = "_ddp_init_helper"  # makes the reducer, also of a copied or unpickled wrapper
_PREPARE = "prepare_for_backward"
_ROUTINE = ("torch.nn.modules._functions", "torch.distributed.algorithms.ddp_comm_hooks.", "accelerate.utils.random")
_INDICES = r"(?:Parameter at index|indices which did not receive grad for rank \d+:) ([\d ]+)(\.\.\.)?"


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


def ignored_names(wrapper: Wrapper) -> set[str]:
    return {name.lstrip(".") for name in wrapper.parameters_to_ignore}


def registered_parameters(wrapper: Wrapper) -> list[Tensor]:
    """Return those that the reducer averages, which needed gradient when it was made, in the order of its indices.

    The reducer names them only beside a copy of its buckets, so it is asked only if the model has changed since.
    """
    present = {
        id(parameter): parameter
        for path, module in wrapper.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if f"{path}.{name}" not in wrapper.parameters_to_ignore
    }
    original = {id(parameter): parameter for parameter in getattr(wrapper, "_module_parameters", ())}
    trained = [parameter for parameter in present.values() if parameter.requires_grad]
    is_comparable = original and not wrapper.parameters_to_ignore  # the two lists spell the names differently
    is_replaced = is_comparable and any(id(parameter) not in original for parameter in trained)
    if len(trained) == len(ready_times(wrapper)) and not is_replaced:
        return trained
    try:
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:  # a sparse gradient has no bucket to copy
        return trained
    registered = {id(parameter): parameter for bucket in buckets for parameter in bucket.parameters()}
    return [registered[key] for key in {**original, **present, **registered} if key in registered]


def ready_times(wrapper: Wrapper) -> list[int]:
    """Return for each index how far into a backward the reducer last took its gradient; 0 if it never has."""
    times: list[Any] = wrapper.reducer.get_backward_stats()
    return times[0] if times and isinstance(times[0], list) else times  # torch 1.10 has a list for each replica


def failures(pattern: str, known: Iterable[Wrapper | None]) -> list[tuple[Wrapper, list[int]]]:
    """Return the wrappers whose reducer has raised this error, each with the indices that it gave.

    Its logger keeps the text, which Lightning replaces in the exception.
    """
    found = []
    for wrapper in dict.fromkeys(filter(None, [*known, *instances_of(Wrapper)])):  # `gc.freeze()` may hide some
        logger = vars(wrapper).get("logger") if "reducer" in vars(wrapper) else None
        text = "" if logger is None else logger._get_ddp_logging_data().strs_map.get("error", "")
        if re.search(pattern, text):
            listed, more = (re.findall(_INDICES, text) or [("", "")])[0]
            indices = [int(index) for index in listed.split()]
            if more:  # the text stops after a hundred
                indices += [index for index, time in enumerate(ready_times(wrapper)) if not time]
            found.append((wrapper, sorted(set(indices))))
    return found


def is_sink(node: object) -> bool:
    """Under `find_unused_parameters`, all outputs of one forward pass through such a node."""
    return type(node).__name__ == "_DDPSinkBackward"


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


def is_routine(collective: Collective) -> bool:
    """Whether it carries SyncBatchNorm's statistics, the reducer's own buckets, or Accelerate's random state."""
    frame = collective.caller()
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_ROUTINE)


def _names_in(*functions: object) -> set[str]:
    codes = (inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(function))
    return {name for code in codes for name in code.co_names}


def probe() -> None:
    """Reads torch's code, since a process group cannot be made for a trial."""
    if not dist.is_available():
        return
    expected = {_SET_UP, _PREPARE, "reducer", "process_group", "parameters_to_ignore", "require_backward_grad_sync"}
    missing = expected - _names_in(*vars(Wrapper).values())
    missing |= {"get_backward_stats", "_get_zeros_like_grad_buckets"} - set(dir(find("torch.distributed", "Reducer")))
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
