"""Turns our saved-tensor hooks on inside chosen calls, and undoes one side effect of having them on."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor, nn

from gradsafe_plugins.observe.census import instances_of
from gradsafe_plugins.observe.compilers import is_traced
from gradsafe_plugins.observe.hook_stack import HookStack
from gradsafe_plugins.observe.patches import Patches
from gradsafe_plugins.observe.saves import Saved, SavedTensors
from gradsafe_plugins.observe.tensors import storage_key


def scope_modules(
    patches: Patches, hooks: HookStack, kinds: set[type[nn.Module]], modules: Iterable[nn.Module] | None
) -> None:
    """Hook the calls of these modules, and of later copies of them. The tap is on the class, which pickle skips."""
    chosen = set(map(id, modules or ()))
    # Any instance of the user's own class runs the faulty line; of torch's classes, only the instances that were seen.
    torch_kinds = {kind for kind in kinds if kind.__module__.startswith("torch.")}
    existing = instances_of(nn.Module) if torch_kinds and modules is not None else []
    others: dict[int, object] = {}
    for module in existing:
        if type(module) in torch_kinds and id(module) not in chosen:
            others[id(module)] = weakref.ref(module, functools.partial(others.pop, id(module)))

    def tap(kind: Any) -> None:
        own = vars(kind).get("__call__")

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = super(kind, module).__call__ if own is None else own.__get__(module)
            if is_traced() or id(module) in others or not patches.live:
                return call(*args, **kwargs)
            return hooks.call(call, *args, **kwargs)

        patches.replace(kind, "__call__", __call__)

    for kind in kinds:
        tap(kind)


def scope_data_parallel(patches: Patches, hooks: HookStack) -> None:
    """Hooks are per thread, and DataParallel runs each replica in a new one."""
    start = threading.Thread.start

    def tapped_start(thread: Any) -> None:
        worker: Callable[..., Any] | None = getattr(thread, "_target", None)
        if patches.live and worker and getattr(worker, "__module__", "") == "torch.nn.parallel.parallel_apply":
            thread._target = functools.partial(hooks.call, worker)
        start(thread)

    patches.replace(threading.Thread, "start", tapped_start)


def hand_back_originals(patches: Patches, saves: SavedTensors) -> None:
    """Under hooks, `ctx.saved_tensors` makes new objects; custom Functions expect their own, with their attributes."""
    unpack_all = vars(torch._C._FunctionBase)["saved_tensors"].__get__
    thread = saves.thread

    def saved_tensors(ctx: Any) -> Any:
        if thread.probing:
            return unpack_all(ctx)
        records: list[Saved] = []
        outer, thread.handed = thread.handed, records
        try:
            tensors = unpack_all(ctx)
        finally:
            thread.handed = outer
        present = [tensor for tensor in tensors if tensor is not None]
        # Torch 2 skips the hooks for Python numbers, and a recomputation unpacks records of its own.
        if len(records) != len(present) or any(saved.by_value for saved in records):
            return tensors
        paired = iter(records)
        return tuple([tensor if tensor is None else _restored(tensor, next(paired)) for tensor in tensors])

    patches.replace(torch.autograd.function.BackwardCFunction, "saved_tensors", property(saved_tensors))


def _restored(tensor: Tensor, saved: Saved) -> Tensor:
    original = saved.original
    if original is None:
        return tensor
    if isinstance(original, Tensor):
        if saved.damage is None or storage_key(tensor) == storage_key(original):
            return original
        kind, attributes = Tensor, vars(original)
    else:
        kind, attributes = original
    if kind is not Tensor and type(tensor) is Tensor:
        with torch.enable_grad():
            tensor = tensor.as_subclass(kind)
    vars(tensor).update({**attributes, **vars(tensor)})
    return tensor
