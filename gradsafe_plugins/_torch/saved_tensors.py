"""This module reaches the `SavedTensor` objects in which autograd's nodes keep their saved tensors.

saved/ uses it to show the program its own tensors in `node._saved_*`, and session/ to find those saved without hooks.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import re
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find, require
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node
from gradsafe_plugins._torch.raw_memory import WORD, words_at

SAVED_TENSOR: Any = find("torch._C._autograd", "SavedTensor")
SHOWS_HOOKS = hasattr(SAVED_TENSOR, "unpack_hook") and hasattr(SAVED_TENSOR, "data")  # from torch 2.10
DETACHED_ERROR = (
    "Trying to use a saved tensor that has been detached in-place, i.e. with .detach_()."
    "This is not supported, please use out-of-place `.detach()` instead"
)
PACK_WRITES_ERROR = "A saved tensor pack hook is modifying its input in place."

_RAW = "_raw_saved_"
_HEAP_TYPE = 1 << 9
_FUSED_KERNEL = re.compile("Attention|Rnn|Lstm|Gru|Ctc|EmbeddingBag|Cudnn")
_OUTPUTS = ("_saved_result", "_saved_output", "_saved_values", "saved_tensors")


class Field(NamedTuple):
    """A field is an attribute of a node that unpacks one saved tensor, or a list of them."""

    node: Node
    name: str
    raw: list[Any]  # the `SavedTensor` objects behind it

    @property
    def may_hold_outputs(self) -> bool:
        return self.name.startswith(_OUTPUTS)

    def unpack(self) -> list[Tensor]:
        found = getattr(self.node, self.name)
        return [item for item in (found if isinstance(found, (tuple, list)) else [found]) if item is not None]

    def unhooked(self) -> list[Tensor]:
        """Return the tensors that autograd saved here while no hooks were on. This calls no unpack hook."""
        if SHOWS_HOOKS:
            return [saved.data for saved in self.raw if saved.unpack_hook is None and saved.data is not None]
        if all(_first_word(saved) == _hooked_word() for saved in self.raw):
            return []
        try:
            return self.unpack()
        except RuntimeError:  # it is overwritten, and PyTorch will say so
            return []


def is_training_norm(node: Node) -> bool:
    """Return whether a node is the backward, or the double backward, of a norm in training mode."""
    is_training = getattr(node, "_saved_training", getattr(node, "_saved_train", True))
    return hasattr(type(node), "_raw_saved_running_mean") and bool(is_training)


def may_be_written_by(node: Node, buffer: Tensor) -> bool:
    """Return whether a node's own operation may write to a buffer after it has saved it."""
    name = type(node).__name__
    if name == "CppFunction":  # TorchScript may have fused a norm
        return buffer.dim() == 1 and "DifferentiableGraph" in node.name()
    if buffer.dtype == torch.uint8 and saves_workspace(type(node)):
        return True
    return name.startswith("Rrelu") or ("Norm" in name and buffer.dim() == 1 and is_training_norm(node))


def saves_workspace(kind: type) -> bool:
    """Return whether a class of nodes is a fused kernel's, which saves buffers with parts that it never fills."""
    return _FUSED_KERNEL.search(kind.__name__) is not None


@functools.lru_cache(maxsize=2048)
def _names(kind: type) -> list[tuple[str, str]]:
    """Return the names of a node class's saved fields, as pairs like `("_raw_saved_self", "_saved_self")`."""
    names = [name for name in dir(kind) if name.startswith(_RAW)]
    return [(name, "saved_tensors" if issubclass(kind, FUNCTION_NODE) else name[len("_raw") :]) for name in names]


def saves_tensors(kind: type) -> bool:
    return bool(_names(kind))


def fields_of(node: Node) -> Iterator[Field]:
    kind: type = type(node)
    for raw_name, name in _names(kind):
        try:
            raw = getattr(node, raw_name)
        except RuntimeError:
            continue  # a backward has freed it
        yield Field(node, name, [item for item in (raw if isinstance(raw, (tuple, list)) else [raw]) if item])


Handler = Callable[[Callable[[Node], Any], Node], Any]
_handlers: list[Handler] = []
_keepers: set[Replacements] = set()  # our getters stay installed while this is not empty


def _get(getter: Callable[[Node], Any], node: Node) -> Any:
    return _handlers[-1](getter, node) if _handlers else getter(node)


@functools.lru_cache(maxsize=None)
def _builtin_getters() -> list[tuple[Any, dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Return each of the hundreds of built-in node classes with its dictionary, torch's getters and ours."""
    kinds: list[type] = [kind for kind in object.__subclasses__() if not kind.__flags__ & _HEAP_TYPE]
    found = []
    for kind in (kind for kind in kinds if "next_functions" in vars(kind) and kind is not torch._C._FunctionBase):
        attributes = gc.get_referents(vars(kind))[0]  # the class refuses `setattr`
        theirs = {name: attributes[name] for _, name in _names(kind)}
        ours = {name: property(functools.partial(_get, getter.__get__)) for name, getter in theirs.items()}
        found += [(ctypes.py_object(kind), attributes, theirs, ours)] if ours else []
    return found


def _use_getters(wrapped: bool) -> None:
    for kind, attributes, theirs, ours in _builtin_getters():
        attributes.update(ours if wrapped else theirs)
        ctypes.pythonapi.PyType_Modified(kind)


def keep_getters(replacements: Replacements) -> None:
    """Install our getters of `node._saved_*`. With no handler they only pass calls on, so checkers can share them."""

    def release() -> None:
        _keepers.discard(replacements)
        if not _keepers:
            _use_getters(wrapped=False)

    if replacements not in _keepers:
        replacements.after_restoring(release)
        if not _keepers:
            _use_getters(wrapped=True)
        _keepers.add(replacements)


def wrap_getters(replacements: Replacements, handler: Handler) -> None:
    """Wrap `node._saved_*`. `handler` is given torch's own getter and the node."""
    replacements.after_restoring(_handlers.clear)
    _handlers.append(handler)
    keep_getters(replacements)


def wrap_saved_tensors(replacements: Replacements, handler: Handler) -> None:
    """Do for a Function's `ctx.saved_tensors` what `wrap_getters` does for built-in nodes."""
    getter = vars(torch._C._FunctionBase)["saved_tensors"].__get__
    replacements.replace(FUNCTION_NODE, "saved_tensors", property(lambda ctx: handler(getter, ctx)))
    if hasattr(SAVED_TENSOR, "unpack"):  # from torch 2.12, a checkpoint gets its inputs back through this
        unpack = SAVED_TENSOR.unpack
        replacements.replace(SAVED_TENSOR, "unpack", lambda saved: handler(unpack, saved))


def _address_of(saved: Any) -> int:
    """Return the address of the C++ object, which pybind11 keeps right after the Python header."""
    _size()  # raises unless that is so
    return ctypes.c_size_t.from_address(id(saved) + object.__basicsize__).value


def _first_word(saved: Any) -> int:
    return ctypes.c_size_t.from_address(_address_of(saved)).value


@functools.lru_cache(maxsize=None)
def _hooked_word() -> int:
    """Return the pointer that every hooked or empty SavedTensor starts with. The self-test calls this first."""
    node = node_saving(torch.ones(1, device="cpu"))
    node._raw_saved_other.register_hooks(id, id)
    return _first_word(node._raw_saved_other)


def node_saving(tensor: Tensor) -> Node:
    """Return a new node that has saved `tensor` as its `_saved_other`."""
    with torch.inference_mode(False), torch.enable_grad():
        return torch.ones((), device="cpu", requires_grad=True).mul(tensor).grad_fn


@functools.lru_cache(maxsize=None)
def _size() -> int:
    """Measure a SavedTensor in bytes, or raise if its layout is unknown. The self-test calls this with no hooks on."""
    first, second = (torch.ones(1, device="cpu", requires_grad=True) for _ in range(2))
    node: Node = torch.atan2(first, second).grad_fn
    pair = node._raw_saved_self, node._raw_saved_other
    addresses = [words_at(id(saved) + object.__basicsize__)[0] for saved in pair]
    size = abs(addresses[0] - addresses[1])
    require(32 <= size <= 256 and not size % WORD, "the two saved tensors of a node to lie side by side")
    for address, tensor in zip(addresses, (first, second)):
        words = words_at(address, size // WORD)
        require(words[0] == tensor._cdata, "a saved tensor to begin with a pointer to its tensor")
        require(not any(address <= word < address + size for word in words), "a saved tensor not to point into itself")
    return size


def _exchange(first: Any, second: Any) -> None:
    """Swap the bytes of two SavedTensors, which is safe because they hold only pointers and flags."""
    size, here, there = _size(), _address_of(first), _address_of(second)
    kept = ctypes.string_at(here, size)
    ctypes.memmove(here, there, size)
    ctypes.memmove(there, kept, size)


def unhook(saved: Any, tensor: Tensor) -> None:
    """Make a SavedTensor hold the input `tensor` as it would with no hooks. No hooks may be on during this call."""
    donor = node_saving(tensor)
    _exchange(saved, donor._raw_saved_other)


def unpack_alone(saved: Any) -> None:
    """Run the unpack hook of a saved tensor whose node is unknown."""
    if SHOWS_HOOKS:
        if saved.unpack_hook is not None:
            saved.unpack_hook(saved.data)
        return
    host = _empty_host()
    _exchange(saved, host._raw_saved_other)
    try:
        host._saved_other  # noqa: B018
    finally:
        _exchange(saved, host._raw_saved_other)


@functools.lru_cache(maxsize=None)
def _empty_host() -> Node:
    """Return a spare node for `unpack_alone`. The self-test makes it, since a checkpoint would count its save."""
    return node_saving(torch.ones(1, device="cpu"))
