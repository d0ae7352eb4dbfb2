"""This module tries each private part of torch once in a process, and tells session/ which features may be used.

No probe runs the engine, draws a random number or touches a device: the program may not have chosen its GPU yet.
"""

from __future__ import annotations

import functools
import gc
import inspect
import threading
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements, ignoring_warnings
from gradsafe_plugins._torch import (
    Unsupported,
    clipping,
    compilers,
    ddp,
    dynamo,
    engine,
    entry_points,
    graph_repairs,
    hooks,
    optimizers,
    require,
    saved_tensors,
    sums,
    tensors,
)
from gradsafe_plugins._torch.sequence_numbers import Identity, next_number, number_of


@dataclass(frozen=True)
class Capabilities:
    """Each field says whether a feature works on this torch. `MEANINGS` describes them."""

    repair: bool = True
    order: bool = True
    checkpoints: bool = True
    stock_flags: bool = True
    regions: bool = True
    region_repairs: bool = True
    reductions: bool = True
    sequence_numbers: bool = True
    clips: bool = True


MEANINGS = {
    "repair": "finding and repairing overwritten tensors",
    "order": "checking the order of backward, step and zero_grad",
    "checkpoints": "naming writes inside torch.utils.checkpoint",
    "stock_flags": "following a requires_grad flag that changes before a double backward",
    "regions": "seeing in-place writes in code under torch.compile",
    "region_repairs": "repairing a tensor that is saved and overwritten in one compiled graph",
    "reductions": "checking that DistributedDataParallel averages each gradient",
    "sequence_numbers": "telling which line made an old graph",
    "clips": "checking gradient clipping and GradScaler",
}


class Result(NamedTuple):
    """This is the outcome of one probe."""

    part: str  # the part of torch that it tried
    needed_for: tuple[str, ...]  # the fields of Capabilities that a failure switches off
    failure: str = ""


def _leaf() -> Tensor:
    return torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=True)


def _ours_only(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Return a handler that calls `ours` on the probing thread, and `theirs` on the program's other threads."""
    thread = threading.get_ident()
    return lambda *args, **kwargs: (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)


def _tensor_memory() -> None:
    require(tensors.without_overrides, "torch._C.DisableTorchFunction")
    with tensors.unobserved():
        whole = torch.zeros(4, device="cpu")
        part, alias = whole[2:], whole.detach()
        require(tensors.storage_key(part) == tensors.storage_key(whole), "a view to lie in its base's storage")
        require(tensors.storage_key(whole) != tensors.storage_key(whole.clone()), "a clone to have its own storage")
        require(tensors.base_of(part) is whole and tensors.hooks_of(whole) is None, "a view to know its base")
        part.add_(1)
        require(tensors.version_of(alias) == 1, "an alias to have the same version counter")


def _weak_storages() -> None:
    tensor = torch.arange(4, device="cpu")[2:]
    weak, like = tensors.WeakStorage(tensor), tensors.meta_like(tensor)
    view = weak.view(like, tensor.device, (1,), 2)
    require(view is not None and view.tolist() == [2, 3], "a weak reference to lead to its storage")
    del tensor, view
    require(weak.is_gone(), "a weak reference to let the storage go")
    tensors.resizable_flags()  # its result is cached, so find it here, where none of the program's modes is on


def _checksums() -> None:
    tensor = torch.arange(200, dtype=torch.float32, device="cpu")
    first, second = sums.sums_of(tensor) or [], sums.sums_of(tensor) or []
    tensor[-1] = 0
    changes = sums.changes([(first, second), (first, sums.sums_of(tensor) or [])])
    require(list(changes) == [1], "a checksum to change with the values, and only then")


def _hook_stack() -> None:
    seen: list[str] = []

    def note(role: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seen.append(role)
        return original(*args, **kwargs)

    handlers = {role: functools.partial(note, role) for role in ("push", "pop", "disable", "enable")}

    stack = hooks.Stack()
    stack.push(lambda tensor: 7, lambda packed: torch.full((2,), packed, dtype=torch.float32, device="cpu"))
    try:
        node = _leaf().exp().grad_fn
    finally:
        stack.pop()
    require(
        next(saved_tensors.fields_of(node)).unpack()[0].tolist() == [7, 7], "pushed saved-tensor hooks to be called"
    )
    with Replacements() as replacements:
        hooks.wrap_stack(replacements, **handlers)
        with torch.autograd.graph.saved_tensors_hooks(*hooks.UNKNOWN_PAIR):
            require("push" in seen, "to intercept the start of saved_tensors_hooks")
        require("pop" in seen, "to intercept the end of saved_tensors_hooks")
        if hasattr(torch.autograd.graph, "disable_saved_tensors_hooks"):  # from torch 1.13
            with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
                require("disable" in seen and not hooks.hooks_are_allowed(), "to see torch.func switch hooks off")
            require("enable" in seen, "to see torch.func switch hooks on again")


def _engine() -> None:
    calls: list[engine.EngineCall] = []
    leaf = _leaf()
    loss = leaf.sum()
    with Replacements() as replacements:
        engine.wrap_engine(replacements, _ours_only(calls.append, lambda call: call.run()))
        loss.backward(retain_graph=True, inputs=[leaf])
    require(len(calls) == 1 and calls[0].outputs[0] is loss, "to intercept backward")
    flags = calls[0].retains_graph, calls[0].creates_graph, calls[0].accumulates, len(calls[0].inputs)
    require(flags == (True, False, True, 1), "the engine's arguments in their known order")
    require(engine.in_forward_mode() in (True, False), "to tell forward-mode AD")


def _steps() -> None:
    class Probed(torch.optim.Optimizer):
        def step(self) -> None:  # type: ignore[override]
            pass

    made_before = Probed([_leaf()], {})
    step_taken_before = made_before.step
    seen: list[object] = []

    def on_step(optimizer: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        seen.append(optimizer)
        return step(*args, **kwargs)

    with Replacements() as replacements:
        optimizers.wrap_steps(replacements, on_step, seen.append)
        clipping.wrap_scaler(replacements, "step", lambda scaler, step, optimizer: step())
        step_taken_before()
        require(made_before in seen, "to intercept an optimizer's step")
        require(Probed([_leaf()], {}) in seen, "a new optimizer to be noticed")
    require(optimizers.is_set_up(made_before), "to tell an optimizer from one that wraps another")


def _functions_and_hooks() -> None:
    born: list[object] = []
    ran: list[object] = []

    def run(original: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...]) -> Any:
        ran.append(ctx)
        return original(ctx, *gradients)

    def wrap(hook: Any) -> Any:
        born.append(hook)
        return hook

    with Replacements() as replacements:
        engine.wrap_functions(replacements, lambda ctx: born.append(ctx), run)
        engine.wrap_node_hooks(replacements, wrap)
        node = Identity.apply(_leaf()).grad_fn
        require(node in born and engine.function_of(node) is Identity, "to intercept the creation of a ctx")
        node.apply(_leaf())
        require(node in ran, "to intercept a Function's backward")
        _leaf().exp().grad_fn.register_hook(id)  # type: ignore[union-attr]
        require(id in born, "to intercept a node's register_hook")
    engine.intercept_once(Identity, "forward", lambda forward, args, kwargs: forward(*args) + 1)
    results = [Identity.apply(_leaf()).tolist() for _ in range(2)]
    require(results == [[2, 2], [1, 1]], "apply to look its forward up once")


def _saved_tensors() -> None:
    factor = _leaf().detach()
    node = (_leaf() * factor).grad_fn
    (field,) = [field for field in saved_tensors.fields_of(node) if field.unpack()]
    handler = _ours_only(lambda getter, node: [0], lambda getter, node: getter(node))
    with Replacements() as replacements:
        saved_tensors.wrap_getters(replacements, handler)
        saved_tensors.wrap_saved_tensors(replacements, lambda getter, node: getter(node))
        require(field.unpack() == [0], "to intercept a node's _saved_ attributes")
    require(len(field.unhooked()) == 1, "to tell that a tensor was saved with no hooks")
    unpacked: list[object] = []
    field.raw[0].register_hooks(lambda tensor: 7, lambda packed: unpacked.append(packed) or factor)  # type: ignore[func-returns-value]
    saved_tensors.unpack_alone(field.raw[0])
    require(unpacked == [7] and not field.unhooked(), "a saved tensor to run its hook")


def _saved_tensor_layout() -> None:
    other = _leaf()
    node = _leaf().sin().grad_fn
    field = next(saved_tensors.fields_of(node))
    saved_tensors.unhook(field.raw[0], other)
    require(field.unpack()[0] is other, "two saved tensors to trade their contents")


def _sequence_numbers() -> None:
    number_of(_leaf().exp().grad_fn)  # before torch 2.1, the first call makes nodes of its own
    before = next_number()
    outputs = _leaf().exp(), Identity.apply(_leaf())
    numbers = [*(number_of(output.grad_fn) for output in outputs), next_number()]
    require(numbers == [before, before + 1, before + 2], "nodes to be numbered")


def _writes() -> None:
    functions = entry_points.functions()[torch]
    require(functions["add"][1].operation == entry_points.OUT, "the schemas to show which functions take out=")
    require("relu_" in functions and any(name == "add_" for _, name, _ in entry_points.methods()), "in-place names")
    require(tensors.storage_classes(), "a class of storages")


def _checkpoints() -> None:
    require(hooks.is_checkpoint_code(torch.utils.checkpoint.CheckpointFunction), "to recognise the reentrant kind")
    if "use_reentrant" not in inspect.signature(torch.utils.checkpoint.checkpoint).parameters:
        return  # torch 1.10 has only the reentrant kind
    packs: list[object] = []

    def on_push(push: Callable[..., None], *pair: Any) -> None:
        packs.append(pair[0])
        push(*pair)

    with Replacements() as replacements:
        hooks.wrap_stack(replacements, push=on_push)
        # For CPU inputs, torch would ask which accelerator there is. That starts the CUDA driver.
        if hasattr(torch.utils.checkpoint, "DefaultDeviceType"):  # from torch 2.1
            replacements.replace(torch.utils.checkpoint.DefaultDeviceType, "_default_device_type", "cpu")
        torch.utils.checkpoint.checkpoint(torch.exp, _leaf(), use_reentrant=False, preserve_rng_state=False)
    require(any(map(hooks.is_checkpoint_code, packs)), "to recognise the hooks of the non-reentrant kind")


_EVERYTHING = tuple(MEANINGS)
_REPAIR = ("repair", "checkpoints", "stock_flags", "regions", "reductions", "sequence_numbers", "clips")
_PROBES: dict[str, tuple[Callable[[], None], tuple[str, ...]]] = {
    "tensor memory": (_tensor_memory, _EVERYTHING),
    "engine": (_engine, _EVERYTHING),
    "optimizer steps": (_steps, _EVERYTHING),
    "in-place operations": (_writes, _EVERYTHING),
    "saved-tensor hooks": (_hook_stack, _REPAIR),
    "Functions and hooks": (_functions_and_hooks, _REPAIR),
    "saved tensors": (_saved_tensors, _REPAIR),
    "weak references to storages": (_weak_storages, _REPAIR),
    "checksums": (_checksums, _REPAIR),
    "checkpoints": (_checkpoints, ("checkpoints",)),
    "layout of saved tensors": (_saved_tensor_layout, ("stock_flags",)),
    "sequence numbers": (_sequence_numbers, ("sequence_numbers", "clips")),
    "torch.compile": (dynamo.probe, ("regions",)),
    "AOTAutograd": (graph_repairs.probe, ("region_repairs",)),
    "DistributedDataParallel": (ddp.probe, ("reductions",)),
    "gradient clipping": (clipping.probe, ("clips",)),
}


def _try(part: str, probe: Callable[[], None], needed_for: tuple[str, ...]) -> Result:
    try:
        probe()
    except Exception as error:
        cause = str(error) if isinstance(error, Unsupported) else f"its test raised {type(error).__name__}: {error}"
        return Result(part, needed_for, cause.splitlines()[0][:200].rstrip(": "))
    return Result(part, needed_for)


@functools.lru_cache(maxsize=None)
def results() -> list[Result]:
    """Run every probe, once in a process."""
    with ignoring_warnings():
        found = [_try("compiler tables", compilers.prepare, _EVERYTHING)]
        pending = (_try(part, *probe) for part, probe in _PROBES.items())
        if getattr(torch.__spec__, "_initializing", False):
            found.extend(pending)  # a thread would wait for this import, and the program has set no mode yet
        else:
            # A new thread is free of the program's modes and hooks.
            thread = threading.Thread(target=found.extend, args=(pending,))
            thread.start()
            thread.join()
    gc.collect()  # else the imports above would bring on a full collection in the first iterations
    return found


def capabilities() -> Capabilities:
    return Capabilities(**{name: False for result in results() if result.failure for name in result.needed_for})


def blind_spots(is_used: Callable[[str], bool]) -> list[str]:
    """Describe each failure that switches off a capability which the run has used."""
    return [
        f"torch {torch.__version__} failed the self-test of {result.part}, which switches off {lost_by(result)}; "
        "PyTorch's own check stays (see `gradsafe doctor`)"
        for result in results()
        if result.failure and any(map(is_used, result.needed_for))
    ]


def lost_by(result: Result) -> str:
    """Say which features a failure switches off, leaving out those that depend on them."""
    names = [name for name in result.needed_for if name in ("repair", "order")] or list(result.needed_for)
    return ", and ".join(MEANINGS[name] for name in names)
