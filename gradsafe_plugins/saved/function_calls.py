"""What is done around the forward of an `autograd.Function`."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._torch import engine
from gradsafe_plugins._torch.tensors import storage_key
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.callbacks import Callback
from gradsafe_plugins.saved.kept_tensors import KeptTensors, tensors_among
from gradsafe_plugins.saved.other_hooks import Layers
from gradsafe_plugins.saved.returns import Returns
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.places import SAVE_DEPTH


class _Thread(threading.local):
    starting: Any = None  # the `ctx` whose forward comes next
    unfinished: list[int] | None = None  # the storages that the running forward's collectives write to


class FunctionCalls:
    """Makes a Function a suspect for its inputs, records what it keeps, and sums a checkpoint's outputs."""

    def __init__(self, layers: Layers, running: Running, callback_of: Callable[[Any], Callback | None]) -> None:
        self.kept = KeptTensors(layers.saves, layers.pack_hook, running)
        self.keeps_tensors: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()  # by Function
        self._callback_of = callback_of
        self._saves = layers.saves
        self._callbacks = layers.calls.callbacks
        self._values = layers.calls.values
        self._thread = _Thread()

    def before_forward(self, ctx: Any, function: Any, callback: Callback | None) -> None:
        """After the window, this follows only a Function's first call, unless it keeps tensors or recomputes."""
        recomputes = callback is not None and callback.recomputes and self._values.is_on
        if recomputes or (
            (self._saves.checksums.is_on or self.keeps_tensors.get(function, True)) and not engine.is_torchs(function)
        ):
            self.keeps_tensors.setdefault(function, False)
            self._thread.starting = ctx
            engine.intercept_once(function, "forward", functools.partial(self._run_forward, function))

    def note_unfinished(self, targets: list[Tensor]) -> None:
        """A Function may save the target of a collective before its values have arrived."""
        if self._thread.unfinished is not None:
            self._thread.unfinished += map(storage_key, targets)

    def _run_forward(self, function: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        thread, checksums = self._thread, self._saves.checksums
        ctx, thread.starting = thread.starting, None
        if ctx is None or engine.function_of(ctx) is not function:  # it was intercepted for another thread
            return forward(*args, **kwargs)
        has_ctx = bool(args) and args[0] is ctx
        with our_code():
            name, callback = f"{function.__name__}.forward", self._callback_of(ctx)
            inputs = [] if engine.is_torchs(function) else tensors_among(args)
            finish = checksums.suspect(inputs, lambda: Write(name, self._callbacks.place(MAX_STACK)))
        is_compared = self._values.is_on and any(ctx.needs_input_grad)
        returns = (
            Returns(code_of(forward), self._callbacks.thread.calls)
            if callback and callback.recomputes and is_compared
            else None
        )
        outer, thread.unfinished = thread.unfinished, []
        try:
            result = forward(*args, **kwargs)
        finally:
            unfinished, thread.unfinished = thread.unfinished, outer
            if returns is not None:
                returns.stop()
        with our_code():
            if finish is not None:
                finish()
            checksums.unfinished = unfinished
            if callback is not None and returns is not None:
                self._values.note_outputs(callback, result, returns, self._callbacks.place(SAVE_DEPTH))
            elif has_ctx:
                self._record_kept(ctx, args[1:], result)
            else:
                engine.intercept_once(function, "setup_context", self._run_setup)
        return result

    def _run_setup(self, setup_context: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
        setup_context(*args, **kwargs)
        with our_code():
            self._record_kept(*args)

    def _record_kept(self, ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
        callback = self._callback_of(ctx)
        if callback is not None and not callback.recomputes and any(ctx.needs_input_grad):
            self.kept.record(callback, ctx, inputs, result)
