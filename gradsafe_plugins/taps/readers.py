"""Taps on the Python code that a backward runs: `autograd.Function`s, reentrant checkpoints among them, and hooks."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from gradsafe_plugins._torch import engine
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.hooks import is_checkpoints
from gradsafe_plugins._torch.tensors import hooks_of
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.ledger.history import Kind, Reader
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.places import NOWHERE, Place
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.hook_stack import HookStack
from gradsafe_plugins.taps.layers import Layers

_READER = "_gradsafe_reader"  # on a ctx


class ReaderTaps:
    """Notes when each reader is made, and runs it through the ledger."""

    def __init__(self, ledger: Ledger, hooks: HookStack, layers: Layers) -> None:
        self._history = ledger.history
        self._readings = ledger.readings
        self._hooks = hooks
        self._save_tap = layers.save_tap
        self._records = layers.records
        self._knows_checkpoints = layers.knows_checkpoints
        self._leaf_hooks: weakref.WeakValueDictionary[int, dict[int, Any]] = weakref.WeakValueDictionary()

    def install(self, replacements: Replacements) -> None:
        engine.tap_functions(replacements, self._on_function, self._run_function)
        engine.tap_node_hooks(replacements, functools.partial(self._as_reader, replacements))
        original: Callable[..., Any] = Tensor.register_hook

        @functools.wraps(original)
        def register_hook(tensor: Tensor, hook: Any) -> Any:
            if is_traced() or not replacements.live or torch.overrides.has_torch_function((tensor,)):
                return original(tensor, hook)  # an override calls this again
            if not tensor.is_leaf:
                return original(tensor, self._as_reader(replacements, hook))
            handle = original(tensor, hook)
            self.note_leaves([tensor])
            return handle

        replacements.replace(Tensor, "register_hook", register_hook)

    def install_while_recording(self, replacements: Replacements) -> None:
        def __setattr__(ctx: Any, name: str, value: Any) -> None:
            super(engine.FUNCTION_NODE, ctx).__setattr__(name, value)
            reader = vars(ctx).get(_READER)
            if reader is not None and replacements.live:
                with our_code():
                    self._history.note_kept(reader, [value])

        replacements.replace(engine.FUNCTION_NODE, "__setattr__", __setattr__)

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Their hooks outlive any forward, so they are left as they are."""
        for hooks in filter(None, map(hooks_of, leaves)):
            self._leaf_hooks[id(hooks)] = hooks

    def doubt_leaf_hooks(self) -> None:
        hooks = [hook for known in list(self._leaf_hooks.values()) for hook in known.values() if not _is_trusted(hook)]
        if hooks:
            self._readings.doubt_if_overwritten(Kind.HOOK, NOWHERE, hooks)

    def _place(self) -> Place:
        return self._save_tap.place_of_reader() if self._records() else NOWHERE

    def _on_function(self, ctx: Any, caller: FrameType | None) -> None:
        try:
            function, reader = engine.function_of(ctx), None
            if torch.is_grad_enabled() and not _is_trusted(function):
                kind = Kind.CHECKPOINT if self._knows_checkpoints and is_checkpoints(function) else Kind.FUNCTION
                roots = functools.partial(_roots_of, weakref.ref(ctx))
                reader = vars(ctx)[_READER] = self._readings.new_reader(kind, self._place(), roots)
            if caller is not None and self._records():
                self._history.open_call(reader, caller)
        except Exception as error:
            raise_as_ours(error)

    def _run_function(self, apply: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...]) -> Any:
        function, reader = engine.function_of(ctx), vars(ctx).get(_READER)
        if reader is None:
            if not _is_trusted(function):  # it is older than the checker
                with our_code():
                    self._readings.doubt_if_overwritten(Kind.FUNCTION, NOWHERE, _roots_of(weakref.ref(ctx)))
            return apply(ctx, *gradients)
        # Torch's own Functions look nothing up by name.
        reads_anything = reader.kind is Kind.CHECKPOINT or not function.__module__.startswith("torch.")
        kept = _tensors_among(vars(ctx).values()) if reads_anything and self._history.has_copies else []
        return self._run(reader, functools.partial(apply, ctx), gradients, reads_anything, kept)

    def _as_reader(self, replacements: Replacements, hook: Any) -> Any:
        if not callable(hook) or _is_trusted(hook):
            return hook
        with our_code():
            reader = self._readings.new_reader(Kind.HOOK, self._place(), lambda: (hook,))
            if self._records():
                self._history.note_kept(reader, [hook])

        def run(*gradients: Any) -> Any:
            if is_traced() or not replacements.live:
                return hook(*gradients)
            if engine.is_accumulating(gradients):
                self._history.retire(reader)
            return self._run(reader, hook, gradients, True, _closed_over(hook) if self._history.has_copies else [])

        with contextlib.suppress(AttributeError):
            functools.update_wrapper(run, hook)
        return run

    def _run(
        self, reader: Reader, code: Callable[..., Any], arguments: tuple[Any, ...], anything: bool, kept: list[Tensor]
    ) -> Any:
        if self._records() or self._history.changes:
            code = functools.partial(self._hooks.call, code)
        return self._readings.run(reader, code, *arguments, caller=sys._getframe(), reads_anything=anything, kept=kept)


def _roots_of(reference: Callable[[], Any]) -> list[Any]:
    ctx = reference()
    if ctx is None:
        return []
    function = engine.function_of(ctx)
    return [*vars(ctx).values(), function.backward, getattr(function, "vjp", None)]


def _closed_over(hook: Any) -> list[Tensor]:
    if type(hook) is functools.partial:
        return _tensors_among([*hook.args, *hook.keywords.values()])
    cells = getattr(hook, "__closure__", None) or ()
    return _tensors_among([*gc.get_referents(*cells), *(getattr(hook, "__defaults__", None) or ())])


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    groups = (
        value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
        for value in values
    )
    items = (item for group in groups for item in group)
    return [item for item in items if issubclass(type(item), Tensor)]


def _is_trusted(code: Any) -> bool:
    """Our own hooks, and those of DDP and FSDP, hold all of a model but compute no gradient from it."""
    inner = code.func if type(code) is functools.partial else code
    return str(getattr(inner, "__module__", "")).startswith(("torch.distributed.", "gradsafe_plugins.session."))
