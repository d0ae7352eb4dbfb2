"""This module reads the private state of DistributedDataParallel and its reducer, for loop/ and the DDP rules."""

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
from gradsafe_plugins._torch.collectives import FUNCTIONAL, FUNCTIONAL_RESULT, Collective, default_group
from gradsafe_plugins._torch.compilers import call_after

Wrapper = DistributedDataParallel

_SET_UP = "_ddp_init_helper"  # this method makes the reducer, also for a copied or unpickled wrapper
_PREPARE = "prepare_for_backward"
_ROUTINE = ("torch.nn.modules._functions", "torch.distributed.algorithms.ddp_comm_hooks.", "accelerate.utils.random")
_INDICES = r"(?:Parameter at index|indices which did not receive grad for rank \d+:) ([\d ]+)(\.\.\.)?"


def existing_wrappers() -> list[Wrapper]:
    """Return the live DDP wrappers. The heap is searched only in a process that has other ranks."""
    if default_group() is None or dist.get_world_size() == 1:
        return []
    return [wrapper for wrapper in instances_of(Wrapper) if "reducer" in vars(wrapper)]


def wrap_set_up(replacements: Replacements, on_made: Callable[[Wrapper], None]) -> None:
    """Call `on_made` with each DDP wrapper that has just made its reducer."""
    call_after(replacements, Wrapper, _SET_UP, lambda _, wrapper, *args, **kwargs: on_made(wrapper))


def reduces_when_prepared(wrapper: Wrapper) -> bool:
    """Return whether the wrapper uses the usual reducer. Compiled autograd's is in Python, and is never prepared."""
    return dist.is_initialized() and not getattr(wrapper, "_use_python_reducer", False)


def registered_parameters(wrapper: Wrapper) -> list[Tensor]:
    """Return the parameters that the reducer averages, in its order: those that required grad when it was made.

    Asking the reducer for them copies its buckets, so that is done only if the model has changed since.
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
    """Return for each parameter's index how far into a backward its gradient was last ready; 0 if it never was."""
    times: list[Any] = wrapper.reducer.get_backward_stats()
    return times[0] if times and isinstance(times[0], list) else times  # torch 1.10 has a list for each replica


def failures(pattern: str, known: Iterable[Wrapper | None]) -> list[tuple[Wrapper, list[int]]]:
    """Return the DDP wrappers whose reducer raised an error that matches `pattern`, each with the parameter indices.

    The text is taken from DDP's logger, since Lightning replaces that of the exception.
    """
    found = []
    for wrapper in dict.fromkeys(filter(None, [*known, *instances_of(Wrapper)])):  # `gc.freeze()` may hide some
        logger = vars(wrapper).get("logger") if "reducer" in vars(wrapper) else None
        text = "" if logger is None else logger._get_ddp_logging_data().strs_map.get("error", "")
        if re.search(pattern, text):
            listed, more = (re.findall(_INDICES, text) or [("", "")])[0]
            indices = [int(index) for index in listed.split()]
            if more:  # the message lists only a hundred indices
                indices += [index for index, time in enumerate(ready_times(wrapper)) if not time]
            found.append((wrapper, sorted(set(indices))))
    return found


def is_sink(node: object) -> bool:
    """Return whether a node is the one that all outputs of a forward pass under `find_unused_parameters`."""
    return type(node).__name__ == "_DDPSinkBackward"


def wrap_reducers(replacements: Replacements, on_prepared: Callable[[object], None]) -> None:
    """Call `on_prepared` with each reducer that DDP or a framework prepares to average the next backward."""
    reducers = find("torch.distributed", "Reducer")
    call_after(replacements, reducers, _PREPARE, lambda _, reducer, *args, **kwargs: on_prepared(reducer))


def collectives_so_far(wrapper: Wrapper) -> int:
    """Return how many collectives the wrapper's group has run, or 0 if the backend does not count them."""
    group: Any = wrapper.process_group
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def is_routine(collective: Collective) -> bool:
    """Return whether a collective carries SyncBatchNorm's statistics, DDP's buckets or Accelerate's random state."""
    frame = collective.caller()
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_ROUTINE)


def _names_in(*functions: object) -> set[str]:
    codes = (inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(function))
    return {name for code in codes for name in code.co_names}


def probe() -> None:
    """Raise unless torch's code still uses the names that we need. The self-test cannot make a process group."""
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
    with Replacements() as replacements:
        wrap_set_up(replacements, lambda wrapper: None)
        wrap_reducers(replacements, lambda reducer: None)
