"""Taps for the trials of `gradsafe fix`. They repair nothing, and work with or without a checker."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins.observe import compilers
from gradsafe_plugins.observe.engine import EngineCall, tap_engine
from gradsafe_plugins.observe.patches import Patches
from gradsafe_plugins.observe.sites import Place, here, is_user_frame
from gradsafe_plugins.observe.steps import tap_steps

_in_transform: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)


class Listener(Protocol):
    def on_optimizer(self, optimizer: Optimizer) -> None: ...

    def on_backward(self, call: EngineCall) -> Any:
        """Must return `call.run()`."""

    def on_update(self, optimizer: Optimizer) -> None:
        """Its parameters now hold the gradient that it applies."""

    def on_stepped(self) -> None: ...

    def on_readout(self, frame: FrameType, value: float) -> None:
        """The user's code turned a tensor into a number."""


class Recording:
    def __init__(self, patches: Patches, listener: Listener) -> None:
        self.modules: list[weakref.ref[nn.Module]] = []  # in the order of their creation, copies included
        self.inplace_flags: list[Place] = []  # where a module's `inplace` was set, with that module
        self.scripted: dict[tuple[str, int, int], None] = {}  # file, first and last line
        self._patches = patches
        self._listener = listener
        self._in_backward = False
        compilers.prepare()
        tap_engine(patches, self._backward)
        tap_steps(patches, self._step, listener.on_optimizer)
        for name in ("__init__", "__setstate__"):
            self._after(nn.Module, name, lambda _, module, *args, **kwargs: self.modules.append(weakref.ref(module)))
        self._after(nn.Module, "__setattr__", self._attribute_set)
        for name in ("item", "__float__"):
            self._after(Tensor, name, self._read_out)
        self._after(importlib.import_module("torch._sources"), "get_source_lines_and_file", self._source_read)

    def _after(self, owner: Any, name: str, callback: Callable[..., None]) -> None:
        """`callback` is given the result, then the arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not compilers.is_traced() and self._patches.live:
                callback(result, *args, **kwargs)
            return result

        self._patches.replace(owner, name, tapped)

    def _backward(self, call: EngineCall) -> Any:
        if self._in_backward or _in_transform() or compilers.is_compiling():
            return call.run()
        self._in_backward = True
        try:
            return self._listener.on_backward(call)
        finally:
            self._in_backward = False

    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

        def recorded() -> Any:
            loss = closure()
            self._listener.on_update(optimizer)
            return loss

        if not callable(closure):
            self._listener.on_update(optimizer)
        elif "closure" in kwargs:
            kwargs = {**kwargs, "closure": recorded}
        else:
            args = (args[0], recorded, *args[2:])
        result = step(*args, **kwargs)
        self._listener.on_stepped()
        return result

    def _attribute_set(self, _: None, module: nn.Module, name: str, value: object) -> None:
        if name == "inplace" and value is True:
            self.inplace_flags.append((here()[0], weakref.ref(module)))

    def _read_out(self, value: object, *_: Any) -> None:
        frame: FrameType | None = sys._getframe(2)
        if frame is not None and frame.f_code.co_name == "__format__":
            frame = frame.f_back
        if frame is not None and isinstance(value, (int, float)) and is_user_frame(frame):
            self._listener.on_readout(frame, value)

    def _source_read(self, found: tuple[list[str], int, str | None], *args: Any, **kwargs: Any) -> None:
        lines, first, file = found
        if file and not file.startswith(torch.__path__[0] + os.sep):
            self.scripted[file, first, first + len(lines) - 1] = None
