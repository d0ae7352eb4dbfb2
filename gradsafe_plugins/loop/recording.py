"""Wrappers for the trials of `gradsafe fix`. They repair nothing, and work with or without a checker."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._torch import compilers, dynamo
from gradsafe_plugins._torch.engine import EngineCall, in_transform, wrap_engine
from gradsafe_plugins._torch.graphs import lines_of
from gradsafe_plugins._torch.optimizers import wrap_steps
from gradsafe_plugins.loop.closures import Closure
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.source.places import Place, here, is_user_frame


class Listener(Protocol):
    """What a recording reports to."""

    def on_optimizer(self, optimizer: Optimizer) -> None: ...

    def on_backward(self, call: EngineCall) -> Any:
        """Must return `call.run()`."""

    def on_update(self, optimizer: Optimizer) -> None:
        """Its parameters now hold the gradient that it applies."""

    def on_stepped(self) -> None: ...

    def on_readout(self, frame: FrameType, value: float) -> None:
        """The user's code turned a tensor into a number."""

    def on_clone(self, size: int) -> None:
        """The user's code cloned this many bytes."""


class Recording:
    """Follows a program's modules, backwards, steps and printed numbers."""

    def __init__(self, replacements: Replacements, listener: Listener) -> None:
        self.modules: list[weakref.ref[nn.Module]] = []  # in the order of their creation, copies included
        self.inplace_flags: list[Place] = []  # where a module's `inplace` was set, with that module
        self.compiled: set[tuple[str, int]] = set()  # file and line
        self._replacements = replacements
        self._listener = listener
        self._in_backward = False
        compilers.prepare()
        wrap_engine(replacements, self._backward)
        wrap_steps(replacements, self._step, listener.on_optimizer)
        for name in ("__init__", "__setstate__"):
            self._after(nn.Module, name, self._module_made)
        self._after(nn.Module, "__setattr__", self._attribute_set)
        for name in ("item", "__float__"):
            self._after(Tensor, name, self._read_out)
        self._after(Tensor, "clone", self._cloned)
        with contextlib.suppress(Exception):  # the checker reports a missing seam
            dynamo.wrap_backends(replacements, self._compile)

    def _compile(self, compilation: dynamo.Compilation) -> Callable[..., Any]:
        self.compiled.update(lines_of(compilation.graph))
        return compilation.run()

    def _after(self, owner: Any, name: str, callback: Callable[..., None]) -> None:
        """`callback` is given the result, then the arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not compilers.is_traced() and self._replacements.live:
                callback(result, *args, **kwargs)
            return result

        self._replacements.replace(owner, name, wrapper)

    def _backward(self, call: EngineCall) -> Any:
        if self._in_backward or in_transform() or compilers.is_compiling():
            return call.run()
        self._in_backward = True
        try:
            return self._listener.on_backward(call)
        finally:
            self._in_backward = False

    def _step(
        self, optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def recorded(run: Callable[[], Any]) -> Any:
            loss = run()
            self._listener.on_update(optimizer)
            return loss

        closure = Closure.among(step, args, kwargs)
        if closure is None:
            self._listener.on_update(optimizer)
        else:
            args, kwargs = closure.run_through(recorded)
        result = step(*args, **kwargs)
        self._listener.on_stepped()
        return result

    def _module_made(self, _: None, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if not dynamo.is_compilers_own(module):
            self.modules.append(weakref.ref(module))

    def _attribute_set(self, _: None, module: nn.Module, name: str, value: object) -> None:
        if name == "inplace" and value is True:
            self.inplace_flags.append((here()[0], weakref.ref(module)))

    def _read_out(self, value: object, *_: Any) -> None:
        frame: FrameType | None = sys._getframe(2)
        if frame is not None and frame.f_code.co_name == "__format__":
            frame = frame.f_back
        if frame is not None and isinstance(value, (int, float)) and is_user_frame(frame):
            self._listener.on_readout(frame, value)

    def _cloned(self, clone: Tensor, *_: Any, **options: Any) -> None:
        if is_user_frame(sys._getframe(2)):
            self._listener.on_clone(clone.numel() * clone.element_size())
