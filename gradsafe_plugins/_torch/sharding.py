"""This module finds where FSDP and DeepSpeed keep a weight, for loop/shards.py to follow.

Under these libraries, called engines here, an optimizer steps one tensor and the graph holds another. None of them
is imported. Each is recognized by its attributes, or by the modules that the program has loaded.
"""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any, Container, NamedTuple, Sequence

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import instances_of, locals_of
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, identity_of, local_part, storage_key

FSDP1, FSDP2, DEEPSPEED = "FSDP1", "FSDP2", "DeepSpeed"
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # what wrappers add to a module's path

# The writes in these modules only move weights and gradients between shards and buffers.
_DEEPSPEED_MOVERS = (
    "deepspeed.comm.",
    "deepspeed.runtime.base_optimizer",
    "deepspeed.runtime.bf16_optimizer",
    "deepspeed.runtime.comm.",
    "deepspeed.runtime.fp16.",
    "deepspeed.runtime.zero.",
)
_MOVERS = ("torch.distributed.fsdp.", "torch.distributed._composable.fsdp.", *_DEEPSPEED_MOVERS)
# The hooks and Functions in these read only their saved tensors. DeepSpeed's checkpoints are not among them.
DEEPSPEED_HOOKS = (*_DEEPSPEED_MOVERS, "deepspeed.runtime.engine", "deepspeed.runtime.utils", "deepspeed.utils.")
_MODEL_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")  # where DeepSpeed's optimizers list the model's weights
_GATHERED = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard", "_local_shard")

Span = Sequence[int]  # the first element in a storage, and the one after the last


class Locations(NamedTuple):
    """This says in which tensors and storages some sharded weights lie."""

    gathered: list[int]  # identities of the tensors, and keys of the storages, that a graph may hold
    shards: list[Tensor]  # the tensors from which those are filled
    spans: list[Span] | None = None  # the weights' parts of the gathered storages, if other weights lie there too


class Weights:
    """This stands for weights that one step changes together. It keeps neither them nor their engine alive."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)

    @property
    def key(self) -> int:
        """Return a number that tells these weights from all other live ones, or 0 once they are gone."""
        owner = self._owner()
        return 0 if owner is None else id(owner)

    def note_step(self) -> bool:
        """Return whether the step that their optimizer is about to take changes these weights."""
        owner = self._owner()
        return owner is not None and self._note_step(owner)

    def find(self) -> Locations:
        owner = self._owner()
        return Locations([], []) if owner is None else self._find(owner)

    def _note_step(self, owner: Any) -> bool:
        return True  # DeepSpeed fills in zeros for weights that have no gradient

    def _find(self, owner: Any) -> Locations:
        raise NotImplementedError


class Sharding(NamedTuple):
    """This says which weights an optimizer's steps change under FSDP or DeepSpeed."""

    engine: str
    weights: list[Weights]
    is_complete: bool = True  # False if some of them could not be found


class _OfFsdp2(Weights):
    """These weights are one parameter under FSDP2."""

    def _note_step(self, owner: Any) -> bool:
        return owner.sharded_param.grad is not None

    def _find(self, owner: Any) -> Locations:
        whole = getattr(owner, "_unsharded_param", None)  # made by its first forward
        gathered = [] if whole is None else [identity_of(whole), storage_key(local_part(whole))]
        return Locations(gathered, [local_part(owner.sharded_param)])


class _OfFsdp1(Weights):
    """These weights are a flat parameter or, with `use_orig_params`, the parameters at these positions in one."""

    def __init__(self, flat: Any, positions: list[int] | None = None) -> None:
        super().__init__(flat)
        self._positions = positions
        self._stepped: set[int] = set()  # the positions that were trained; an optimizer may list frozen ones too

    def _note_step(self, owner: Any) -> bool:
        if self._positions is None:
            return owner.grad is not None
        members = {at: owner._params[at] for at in self._positions}
        self._stepped.update(at for at, member in members.items() if member.requires_grad or member.grad is not None)
        return any(member.grad is not None for member in members.values())

    def _find(self, owner: Any) -> Locations:
        buffers = [getattr(owner, name, None) for name in _GATHERED]
        keys = [storage_key(buffer) for buffer in buffers if buffer is not None]
        # Under NO_SHARD the graph may hold the shard itself, and a write to it is then an ordinary one.
        is_direct = all(buffer is None for buffer in buffers[:-1])
        shards: list[Any] = [] if is_direct or buffers[-1] is None else buffers[-1:]
        spans = self._spans(owner)
        return Locations([identity_of(owner), *keys] if spans is None else keys, shards, spans)

    def _spans(self, flat: Any) -> list[Span] | None:
        if self._positions is None or len(self._stepped) == len(flat._params):
            return None
        sizes = getattr(flat, "_numels_with_padding", flat._numels)  # torch 2.1 added padding
        spans: list[Span] = []
        start = 0
        for size, is_padding in zip(sizes, getattr(flat, "_is_padding_mask", [False] * len(sizes))):
            spans += [] if is_padding else [(start, start + size)]
            start += size
        return [spans[at] for at in self._stepped]


class _OfDeepSpeed(Weights):
    """These are all the weights to which one of DeepSpeed's optimizers copies its master weights."""

    def _find(self, owner: Any) -> Locations:
        gathered, shards = [], []
        for parameter in parameters_of(owner):
            gathered.append(identity_of(parameter))
            shard = getattr(parameter, "ds_tensor", None)
            if shard is None:
                gathered.append(storage_key(parameter))
            else:  # ZeRO-3 gathers it into a new storage each time
                shards.append(shard)
        return Locations(gathered, shards)


class _OfZero3(Weights):
    """These weights are one parameter under ZeRO-3, whether or not it is trained."""

    def _find(self, owner: Any) -> Locations:
        return Locations([identity_of(owner)], [] if owner.ds_tensor is None else [owner.ds_tensor])


def module_being_hooked(code: Any) -> Module | None:
    """Return the module for which FSDP or DeepSpeed is just putting this hook or Function into a graph, if any."""
    frame: FrameType | None = sys._getframe(1) if str(code.__module__).startswith(_MOVERS) else None
    while frame is not None:
        if "module" in frame.f_code.co_varnames and is_sharding_code(frame):
            module = locals_of(frame).get("module")
            return module if isinstance(module, Module) else None
        frame = frame.f_back
    return None


def sharded_in(module: Module) -> list[Weights]:
    """Return the weights that an engine gathers for a module and its children, even before their forward."""
    inside = {id(item): vars(item) for item in Module.modules(module)}
    # Up to torch 2.0, a module has a list of handles.
    handles = [handle for state in inside.values() for handle in state.get("_handles") or [state.get("_handle")]]
    flats = [handle.flat_param for handle in handles if hasattr(handle, "flat_param")]

    partitioned = [parameter for parameter in Module.parameters(module) if hasattr(parameter, "ds_tensor")]
    return [*map(_OfFsdp1, flats), *map(_OfFsdp2, _fsdp2_parameters(inside)), *map(_OfZero3, partitioned)]


def is_sharding_code(frame: FrameType | None) -> bool:
    """Return whether a frame is FSDP's or DeepSpeed's, whose writes only move values between their own tensors."""
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_MOVERS)


def is_engine_state(kind: type) -> bool:
    """Return whether a class is part of DeepSpeed's own state, all of which ZeRO-3's module hooks refer to."""
    return str(kind.__module__).startswith(_DEEPSPEED_MOVERS) and not issubclass(kind, Module)


def own_path(path: str) -> str:
    """Return a module's dotted path without the parts that FSDP's and checkpoint's wrappers add."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPED)


def parameters_of(optimizer: Any) -> list[Tensor]:
    """Return the model's parameters that an optimizer trains, even where DeepSpeed lists master weights."""
    groups = _model_groups(optimizer) or [group["params"] for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group]


def inner_optimizer(optimizer: Any) -> Any:
    """Return the torch optimizer inside one of DeepSpeed's, and anything else as it is."""
    return getattr(optimizer, "optimizer", optimizer) if _model_groups(optimizer) else optimizer


def _model_groups(optimizer: Any) -> Any:
    is_deepspeeds = any(kind.__module__.startswith("deepspeed.") for kind in type(optimizer).__mro__)
    return is_deepspeeds and next(filter(None, (getattr(optimizer, name, None) for name in _MODEL_GROUPS)), None)


def sharding_of(optimizer: Optimizer, parameters: list[Tensor]) -> Sharding | None:
    """Return what a running step changes, or None if the graph holds the very parameters that it updates."""
    wrapper = next((item for item in _deepspeed_callers() if item is not optimizer and _model_groups(item)), None)
    if wrapper is not None:
        return Sharding(DEEPSPEED, [_OfDeepSpeed(wrapper)])
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    first, second = _under_fsdp1(parameters), _under_fsdp2(parameters)
    return first._replace(weights=first.weights + second.weights) if first and second else first or second


def stepping_engine() -> Module | None:
    """Return the DeepSpeed engine whose `step` is running."""
    return next((item for item in _deepspeed_callers() if isinstance(item, Module)), None)


def _deepspeed_callers() -> list[Any]:
    """Return the objects of DeepSpeed's whose methods are running, innermost first."""
    callers = []
    frame: FrameType | None = sys._getframe(1) if "deepspeed" in sys.modules else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("deepspeed."):
            callers.append(locals_of(frame).get("self"))
        frame = frame.f_back
    return callers


def _is_flat(parameter: Tensor) -> bool:
    return "_param_infos" in vars(parameter)


def _under_fsdp1(parameters: list[Tensor]) -> Sharding | None:
    weights: list[Weights] = [_OfFsdp1(item) for item in parameters if _is_flat(item)]
    members = {id(item) for item in parameters if vars(item).get("_fsdp_flattened") and not _is_flat(item)}
    # An original parameter does not lead back to its flat parameter.
    flats: list[Any] = list(filter(_is_flat, instances_of(Parameter))) if members else []
    found: set[int] = set()
    for flat in flats:
        positions = [at for at, member in enumerate(flat._params or ()) if id(member) in members]
        if positions:
            weights.append(_OfFsdp1(flat, positions))
            found.update(map(id, flat._params))
    return Sharding(FSDP1, weights, members <= found) if weights or members else None


def _under_fsdp2(parameters: list[Tensor]) -> Sharding | None:
    wanted = {id(item) for item in parameters if type(item) not in PLAIN_TYPES}
    owners = _fsdp2_parameters() if wanted else []
    weights: list[Weights] = [_OfFsdp2(owner) for owner in owners if id(owner.sharded_param) in wanted]
    return Sharding(FSDP2, weights) if weights else None


def _fsdp2_parameters(modules: Container[int] | None = None) -> list[Any]:
    """Return FSDP2's record of each parameter in the modules with these ids, or in all modules."""
    owners = {}
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    for entry in [entry for module, entry in list(states.items()) if modules is None or id(module) in modules]:
        state = entry() if isinstance(entry, weakref.ref) else entry
        # Before torch 2.12, a state has only one group.
        for group in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]:
            owners.update({id(owner): owner for owner in getattr(group, "fsdp_params", ())})
    return list(owners.values())
