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
from gradsafe_plugins._torch.hooks import function_behind, is_checkpoints
from gradsafe_plugins._torch.sharding import DEEPSPEED_HOOKS, module_being_hooked
from gradsafe_plugins._torch.tensors import hooks_of, post_accumulate_hooks_of, storage_key
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.heap import is_exactly
from gradsafe_plugins.ledger.history import Kind, Reader
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.places import NOWHERE, Place
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.hook_stack import HookStack
from gradsafe_plugins.taps.layers import Layers

_BUILDS_A_GRAPH = frozenset({"enable_grad", "set_grad_enabled"})
_TRUSTED_MODULES = (
    "torch.distributed.",
    *DEEPSPEED_HOOKS,
    "gradsafe_plugins.session.",
    "gradsafe_plugins.taps.regions",
)


class ReaderTaps:
    """Notes when each reader is made, and runs it through the ledger."""

    def __init__(self, ledger: Ledger, hooks: HookStack, layers: Layers) -> None:
        self._history = ledger.history
        self._readings = ledger.readings
        self._shards = ledger.shards
        self._wiring = ledger.wiring
        self._hooks = hooks
        self._save_tap = layers.save_tap
        self._records = layers.records
        self._knows_checkpoints = layers.knows_checkpoints
        self._of_contexts: dict[int, Reader] = {}  # by id: a Function may go through the attributes of its ctx
        self._handed_to: dict[int, int] = {}  # by id of a leaf's post-accumulate hooks: its storage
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
        replacements.after_restoring(self._of_contexts.clear)
        if hasattr(Tensor, "register_post_accumulate_grad_hook"):
            self._tap_post_accumulate(replacements)

    def _tap_post_accumulate(self, replacements: Replacements) -> None:
        original: Callable[..., Any] = Tensor.register_post_accumulate_grad_hook

        @functools.wraps(original)
        def register(tensor: Tensor, hook: Any) -> Any:
            handle = original(tensor, hook)
            if not is_traced() and replacements.live:
                self.note_leaves([tensor])
            return handle

        replacements.replace(Tensor, "register_post_accumulate_grad_hook", register)

    def install_while_recording(self, replacements: Replacements) -> None:
        def __setattr__(ctx: Any, name: str, value: Any) -> None:
            super(engine.FUNCTION_NODE, ctx).__setattr__(name, value)
            reader = self._of_contexts.get(id(ctx))
            if reader is not None and replacements.live:
                with our_code():
                    if name == engine.MARKED_DIRTY:
                        self._history.note_dirty(reader, _tensors_among([value]))
                    elif name not in engine.AUTOGRADS_OWN:
                        self._history.note_kept(reader, [value])
                    if reader.kind is Kind.CHECKPOINT and name == "run_function" and not any(ctx.needs_input_grad):
                        self._wiring.note_checkpoint_without_graph(value, reader.place)

        replacements.replace(engine.FUNCTION_NODE, "__setattr__", __setattr__)

    def reader_of(self, ctx: Any) -> Reader | None:
        return self._of_contexts.get(id(ctx))

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Their hooks outlive any forward, so they are left as they are."""
        for leaf in leaves:
            for hooks in filter(None, (hooks_of(leaf), post_accumulate_hooks_of(leaf))):
                self._leaf_hooks[id(hooks)] = hooks
            if handed := post_accumulate_hooks_of(leaf):
                self._handed_to[id(handed)] = storage_key(leaf)

    def doubt_leaf_hooks(self) -> None:
        if not self._leaf_hooks:
            return
        groups = {
            key: [hook for hook in known.values() if not _is_trusted(hook)]
            for key, known in list(self._leaf_hooks.items())
        }
        self._handed_to = {key: storage for key, storage in self._handed_to.items() if key in groups}
        hooks = [hook for group in groups.values() for hook in group]
        if hooks:
            handed = [storage for key, storage in self._handed_to.items() if groups[key]]
            self._readings.doubt_if_overwritten(Kind.HOOK, NOWHERE, hooks, handed=handed)

    def _place(self) -> Place:
        return self._save_tap.place_of_reader() if self._records() else NOWHERE

    def _meet_if_trusted(self, code: Any) -> bool:
        if not _is_trusted(code):
            return False
        with our_code():
            module = module_being_hooked(function_behind(code))
            if module is not None:
                self._shards.meet(module)
        return True

    def _on_function(self, ctx: Any, caller: FrameType | None) -> None:
        if is_traced():
            return
        try:
            function, reader = engine.function_of(ctx), None
            if torch.is_grad_enabled() and not self._meet_if_trusted(function):
                kind = Kind.CHECKPOINT if self._knows_checkpoints and is_checkpoints(function) else Kind.FUNCTION
                readers, key = self._of_contexts, id(ctx)
                roots = functools.partial(_roots_of, weakref.ref(ctx, lambda _: readers.pop(key, None)))
                reader = readers[key] = self._readings.new_reader(kind, self._place(), roots, _recomputes(function))
            if caller is not None and self._records():
                self._history.open_call(reader, caller)
        except Exception as error:
            raise_as_ours(error)

    def _run_function(self, apply: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...]) -> Any:
        function, reader = engine.function_of(ctx), self._of_contexts.get(id(ctx))
        if reader is None:
            if not is_traced() and not _is_trusted(function):  # it is older than the checker
                with our_code():
                    self._readings.doubt_if_overwritten(Kind.FUNCTION, NOWHERE, _roots_of(weakref.ref(ctx)))
            return apply(ctx, *gradients)
        # Torch's own Functions look nothing up by name.
        reads_anything = reader.kind is Kind.CHECKPOINT or not function.__module__.startswith("torch.")
        kept = _tensors_among(vars(ctx).values()) if reads_anything and self._history.has_copies else []
        if reads_anything and self._shards.predates_update(reader):
            with our_code():
                for tensor in _tensors_among(vars(ctx).values()):
                    self._shards.note_use(tensor, reader.place, reader.serial)
        return self._run(reader, functools.partial(apply, ctx), gradients, reads_anything, kept)

    def _as_reader(self, replacements: Replacements, hook: Any) -> Any:
        if not callable(hook) or is_traced() or self._meet_if_trusted(hook):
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


def _recomputes(function: Any) -> bool:
    """Whether its backward looks like a checkpoint's."""
    backward = function.backward
    while hasattr(backward, "__wrapped__"):
        backward = backward.__wrapped__
    return not _BUILDS_A_GRAPH.isdisjoint(getattr(getattr(backward, "__code__", None), "co_names", ()))


def _closed_over(hook: Any) -> list[Tensor]:
    if type(hook) is functools.partial:
        return _tensors_among([*hook.args, *hook.keywords.values()])
    cells = getattr(hook, "__closure__", None) or ()
    return _tensors_among([*gc.get_referents(*cells), *(getattr(hook, "__defaults__", None) or ())])


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    groups = (
        value.values() if type(value) is dict else value if is_exactly(value, list, tuple) else (value,)
        for value in values
    )
    items = (item for group in groups for item in group)
    return [item for item in items if issubclass(type(item), Tensor)]


def _is_trusted(code: Any) -> bool:
    """Our own hooks, and those of DDP, FSDP and DeepSpeed, hold all of a model but compute no gradient from it."""
    return str(getattr(function_behind(code), "__module__", "")).startswith(_TRUSTED_MODULES)
