"""Wrappers on the ways in which Python code enters a graph: `autograd.Function`s and gradient hooks."""

from __future__ import annotations

import contextlib
import functools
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
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.saved.callbacks import Callback, Kind
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.other_hooks import Layers
from gradsafe_plugins.source.places import NOWHERE, SAVE_DEPTH, Place
from gradsafe_plugins.source.reach import storages_held

_LEAF_HOOK = "a gradient hook on a leaf may read the overwritten tensor in another way than as a saved tensor"
_BUILDS_A_GRAPH = frozenset({"enable_grad", "set_grad_enabled"})
_TRUSTED_MODULES = (
    "torch.distributed.",
    *DEEPSPEED_HOOKS,
    "gradsafe_plugins.session.",
    "gradsafe_plugins.saved.regions",
)


class CallbackWrappers:
    """Notes when each callback is made, and runs it through `Calls`."""

    def __init__(self, loop: Loop, layers: Layers) -> None:
        self._loop = loop
        self._calls = layers.calls
        self._callbacks = layers.calls.callbacks
        self._pack_hook = layers.pack_hook
        self._knows_checkpoints = layers.knows_checkpoints
        # By the id of a ctx, since a Function may go through the attributes of its own.
        self._of_contexts: dict[int, tuple[Callback, weakref.ref[Any]]] = {}
        self._handed_to: dict[int, int] = {}  # by id of a leaf's post-accumulate hooks: its storage
        self._leaf_hooks: weakref.WeakValueDictionary[int, dict[int, Any]] = weakref.WeakValueDictionary()

    def install(self, replacements: Replacements) -> None:
        engine.wrap_functions(replacements, self._on_function, self._run_function)
        engine.wrap_node_hooks(replacements, functools.partial(self._as_callback, replacements))
        original: Callable[..., Any] = Tensor.register_hook

        @functools.wraps(original)
        def register_hook(tensor: Tensor, hook: Any) -> Any:
            if is_traced() or not replacements.live or torch.overrides.has_torch_function((tensor,)):
                return original(tensor, hook)  # an override calls this again
            if not tensor.is_leaf:
                return original(tensor, self._as_callback(replacements, hook))
            handle = original(tensor, hook)
            self.note_leaves([tensor])
            return handle

        replacements.replace(Tensor, "register_hook", register_hook)
        replacements.after_restoring(self._of_contexts.clear)
        if hasattr(Tensor, "register_post_accumulate_grad_hook"):
            self._wrap_post_accumulate(replacements)

    def _wrap_post_accumulate(self, replacements: Replacements) -> None:
        original: Callable[..., Any] = Tensor.register_post_accumulate_grad_hook

        @functools.wraps(original)
        def register(tensor: Tensor, hook: Any) -> Any:
            handle = original(tensor, hook)
            if not is_traced() and replacements.live:
                self.note_leaves([tensor])
            return handle

        replacements.replace(Tensor, "register_post_accumulate_grad_hook", register)

    def install_while_watching(self, replacements: Replacements) -> None:
        def __setattr__(ctx: Any, name: str, value: Any) -> None:
            super(engine.FUNCTION_NODE, ctx).__setattr__(name, value)
            callback = self._of_contexts.get(id(ctx), (None,))[0]
            if callback is not None and callback.state is not None and replacements.live:
                with our_code():
                    if name == engine.MARKED_DIRTY:
                        callback.state.note_dirty(_tensors_among([value]))
                    elif name not in engine.AUTOGRADS_OWN:
                        callback.state.add([value])
                    if callback.kind is Kind.CHECKPOINT and name == "run_function" and not any(ctx.needs_input_grad):
                        self._loop.wiring.note_checkpoint_without_graph(value, callback.place)

        replacements.replace(engine.FUNCTION_NODE, "__setattr__", __setattr__)

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Their hooks outlive any forward, so they are left as they are."""
        for leaf in leaves:
            for hooks in filter(None, (hooks_of(leaf), post_accumulate_hooks_of(leaf))):
                self._leaf_hooks[id(hooks)] = hooks
            if handed := post_accumulate_hooks_of(leaf):
                self._handed_to[id(handed)] = storage_key(leaf)

    def check_leaf_hooks(self, overwritten: set[int]) -> None:
        """Such a hook belongs to no forward, so nothing says which values it should see."""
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
            held = storages_held(hooks)
            for key in overwritten if held is None else overwritten & {*held, *handed}:
                self._loop.running.forbid_repairs(_LEAF_HOOK, key)

    def _place(self, code: Any) -> Place:
        """After the window, the callback's own first line stands for where it was used."""
        if self._pack_hook.is_watching:
            return self._callbacks.place(SAVE_DEPTH)
        code = getattr(code, "__code__", None)
        return NOWHERE if code is None else ([(code, code.co_firstlineno)], None)

    def _meet_if_trusted(self, code: Any) -> bool:
        if not _is_trusted(code):
            return False
        with our_code():
            module = module_being_hooked(function_behind(code))
            if module is not None:
                self._loop.shards.meet(module)
        return True

    def _on_function(self, ctx: Any, caller: FrameType | None) -> None:
        if is_traced():
            return
        try:
            function, callback = engine.function_of(ctx), None
            if torch.is_grad_enabled() and not self._meet_if_trusted(function):
                if self._knows_checkpoints and is_checkpoints(function):
                    callback = self._calls.add(Kind.CHECKPOINT, self._callbacks.place(SAVE_DEPTH), (), ctx)
                else:
                    recomputes = ctx if _recomputes(function) else None
                    callback = self._calls.add(Kind.FUNCTION, self._place(function.backward), (), recomputes)
                known, key = self._of_contexts, id(ctx)
                known[key] = callback, weakref.ref(ctx, lambda _: known.pop(key, None))
            if caller is not None:
                self._callbacks.begin_function(callback, caller)
        except Exception as error:
            raise_as_ours(error)

    def _run_function(self, apply: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...]) -> Any:
        function, callback = engine.function_of(ctx), self._of_contexts.get(id(ctx), (None,))[0]
        if callback is None:
            if is_traced() or _is_trusted(function):
                return apply(ctx, *gradients)
            callback = self._callbacks.add(Kind.FUNCTION, self._place(function.backward))
            callback.retire()  # it is older than these wrappers
        is_torchs = function.__module__.startswith("torch.")  # and so looks nothing up by name
        attributes = vars(ctx)
        call = self._calls.begin(callback, sys._getframe(), attributes.values, None if is_torchs else function)
        try:
            if attributes and (call.held or self._loop.shards.latest) and (callback.recomputes or not is_torchs):
                with our_code():
                    self._calls.recomputations.note_kept(call, _tensors_among(attributes.values()))
            return HOOK_STACK.call(apply, ctx, *gradients)
        finally:
            self._calls.end(call)

    def _as_callback(self, replacements: Replacements, hook: Any) -> Any:
        if not callable(hook) or is_traced() or self._meet_if_trusted(hook):
            return hook
        with our_code():
            callback = self._calls.add(Kind.HOOK, self._place(hook), [hook])

        def run(*gradients: Any) -> Any:
            if is_traced() or not replacements.live:
                return hook(*gradients)
            if engine.is_accumulating(gradients):
                callback.retire()
            call = self._calls.begin(callback, sys._getframe(), lambda: (hook,))
            try:
                return HOOK_STACK.call(hook, *gradients)
            finally:
                self._calls.end(call)

        with contextlib.suppress(AttributeError):
            functools.update_wrapper(run, hook)
        return run


def _recomputes(function: Any) -> bool:
    """Whether its backward looks like a checkpoint's."""
    backward = function.backward
    while hasattr(backward, "__wrapped__"):
        backward = backward.__wrapped__
    return not _BUILDS_A_GRAPH.isdisjoint(getattr(getattr(backward, "__code__", None), "co_names", ()))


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
