"""This module sums what each call inside a Function returns, since a forward there saves nothing to compare.

`recomputed_values.py` compares the sums. They are taken from Python's profiler hook, because a hook on modules or a
function mode would change what PyTorch runs.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from types import CodeType, FrameType
from typing import Any, NamedTuple, Sized

import torch
from torch import Tensor
from torch.nn import functional

from gradsafe_plugins._torch.modules import MODULE_CALL, own_parameters
from gradsafe_plugins._torch.sums import Sums, sums_of
from gradsafe_plugins._torch.tensors import describe, storage_key, without_overrides
from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.saved.records import tensors_among
from gradsafe_plugins.source.places import SAVE_DEPTH, Place, here, is_own_frame, is_user_frame

_UNFILLING = ("empty", "new_empty", "_grouped_mm", "apply")  # what these return may be partly unfilled


class Returned(NamedTuple):
    """This describes the result of one call. For the program's own functions, only the shapes are kept."""

    place: Place
    shapes: tuple[object, ...]
    tensor: str = ""  # the type and shape of the first tensor
    sums: Sums | None = None  # the sums of that tensor
    requires_grad: bool = False
    inputs: Sums | None = None  # the sums of all its tensor arguments
    options: object = None  # its other arguments
    is_trainable: bool = False  # it is a module with trainable parameters of its own


class _Thread(threading.local):
    following: tuple[Returns, ...] = ()


_thread = _Thread()


class Returns:
    """This class collects what modules, `torch.nn.functional` and the program's functions return, until `stop`."""

    def __init__(self, code: CodeType | None, running: Sized) -> None:
        self.running, self.depth = running, len(running)  # the callbacks that a backward is running on this thread
        self.outputs: dict[tuple[object, int], Returned] = {}  # by a module's id or a call site, and a call's number
        self.calls: Counter[object] = Counter()
        self.callees: dict[int, object] = {}  # by the key of a storage: what returned it to `code`
        self.may_be_unfilled = self.has_nested_tensors = False
        self.code = code
        self.is_followed = sys.getprofile() in (None, _on_event)  # a profiler keeps its place
        if self.is_followed:
            _thread.following += (self,)
            sys.setprofile(_on_event)

    def stop(self) -> None:
        _thread.following = tuple(returns for returns in _thread.following if returns is not self)
        if not _thread.following and sys.getprofile() is _on_event:
            sys.setprofile(None)


def _on_event(frame: FrameType, event: str, result: Any) -> None:
    if event == "return":
        if result is not None and (issubclass(type(result), (Tensor, tuple)) or type(result) in (list, dict)):
            try:
                _on_return(frame, result)
            except Exception as error:
                raise_as_ours(error)
    elif event == "c_call" and result.__name__.startswith(_UNFILLING) and not is_own_frame(frame):
        for returns in _thread.following:
            returns.may_be_unfilled = True


def _on_return(frame: FrameType, result: Any) -> None:
    code, caller = frame.f_code, frame.f_back
    is_module = code is MODULE_CALL
    if caller is None or not (is_module or is_user_frame(caller)):
        return
    tensors = tensors_among([result])
    # Leave out another checkpoint that recomputes, as an outer one does when a Function asks for its saved tensors.
    following = [returns for returns in _thread.following if len(returns.running) <= returns.depth]
    if not (tensors and following):
        return
    with without_overrides():
        is_nested = any(getattr(tensor, "is_nested", False) for tensor in tensors)
    for returns in following:
        returns.has_nested_tensors |= is_nested and not torch.is_grad_enabled()
        if caller.f_code is returns.code:
            callee = code, type(frame.f_locals.get("self")), _arguments_of(frame)[1]
            returns.callees.update((storage_key(tensor), callee) for tensor in tensors)
    is_summed = is_module or frame.f_globals is vars(functional)
    if is_nested or not (is_summed or is_user_frame(frame)):
        return
    module: Any = frame.f_locals["self"] if is_module else None
    with without_overrides():
        place = here(SAVE_DEPTH, frame if is_summed else caller)
        returned = Returned(place, tuple(tensor.shape for tensor in tensors), describe(tensors[0]))
        if is_summed:
            given, options = _arguments_of(frame)
            inputs = [part for tensor in given for part in sums_of(tensor) or ()]
            is_trainable = is_module and any(weight.requires_grad for weight in own_parameters(module))
            details = sums_of(tensors[0]), tensors[0].requires_grad, inputs, options, is_trainable
            returned = Returned(place, returned.shapes, returned.tensor, *details)
    key = id(module) if is_module else (code, caller.f_code, caller.f_lasti)
    for returns in following:
        returns.calls[key] += 1
        returns.outputs[key, returns.calls[key]] = returned


def _arguments_of(frame: FrameType) -> tuple[list[Tensor], object]:
    """Return a call's tensor arguments, and its numbers, flags and strings."""
    code, variables = frame.f_code, frame.f_locals
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], "args", "input", "kwargs")
    groups = [variables.get(name) for name in dict.fromkeys(names)]
    groups = [it.values() if type(it) is dict else it if type(it) is tuple else [it] for it in groups]
    values = [value for group in groups for value in group or ()]
    return tensors_among(values), [value for value in values if type(value) in (bool, int, float, str)]
