"""Wrappers on the ways in which Python code enters a graph: `autograd.Function`s and gradient hooks.

Most Functions can get at no tensor but those that they saved. So one becomes a callback only if its `backward` names
something that holds a tensor, or once it keeps more than a number on its `ctx`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import engine
from gradsafe_plugins._torch.compilers import call_after, in_dynamo, is_traced
from gradsafe_plugins._torch.hooks import function_behind, is_checkpoints
from gradsafe_plugins._torch.sharding import DEEPSPEED_HOOKS, module_being_hooked
from gradsafe_plugins._torch.tensors import hooks_of, post_accumulate_hooks_of, storage_key
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.saved.callbacks import Callback, Kind
from gradsafe_plugins.saved.function_calls import FunctionCalls
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.kept_tensors import tensors_among
from gradsafe_plugins.saved.other_hooks import Layers
from gradsafe_plugins.saved.returns import Returns
from gradsafe_plugins.saved.shared_gradients import SharedGradients
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.places import NOWHERE, SAVE_DEPTH, Place, first_line_of
from gradsafe_plugins.source.reach import is_atom, storages_held

_LEAF_HOOK = "a gradient hook on a leaf may read the overwritten tensor in another way than as a saved tensor"
_NEW_GLOBAL = "the backward of {function} can read a tensor whose writes gradsafe has not followed"
_UNKNOWN = None, None, NOWHERE
_BUILDS_A_GRAPH = frozenset({"enable_grad", "set_grad_enabled"})
_TRUSTED_MODULES = (
    "torch.distributed.",
    *DEEPSPEED_HOOKS,
    "gradsafe_plugins.session.",
    "gradsafe_plugins.saved.regions",
    "gradsafe_plugins.saved.shared_gradients",
)


class CallbackWrappers:
    """Notes when each callback is made, and runs it through `Calls`."""

    def __init__(self, loop: Loop, layers: Layers) -> None:
        self.functions = FunctionCalls(layers, loop.running, lambda ctx: self._of_contexts.get(id(ctx), _UNKNOWN)[0])
        self.shared_gradients = SharedGradients(layers.saves, loop)
        self._loop = loop
        self._calls = layers.calls
        self._callbacks = layers.calls.callbacks
        self._pack_hook = layers.pack_hook
        self._saves = layers.saves
        self._knows_checkpoints = layers.knows_checkpoints
        # By the id of a ctx, since a Function may go through the attributes of its own.
        self._of_contexts: dict[int, tuple[Callback | None, weakref.ref[Any], Place]] = {}
        self._hooks: weakref.WeakSet[Callback] = weakref.WeakSet()
        self._holds_nothing: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()  # by Function
        self._handed_to: dict[int, int] = {}  # by id of a leaf's post-accumulate hooks: its storage
        self._leaf_hooks: weakref.WeakValueDictionary[int, dict[int, Any]] = weakref.WeakValueDictionary()
        loop.origins.checkpoint_at = self._checkpoint_at

    def _checkpoint_at(self, node: Any) -> Place | None:
        callback = self._of_contexts.get(id(node), _UNKNOWN)[0]
        return callback.place if callback is not None and callback.recomputes else None

    def install(self, replacements: Replacements) -> None:
        engine.wrap_functions(
            replacements, lambda ctx: self._on_function(ctx) if replacements.live else None, self._run_function
        )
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
        self._wrap_attributes(replacements)
        if hasattr(Tensor, "register_post_accumulate_grad_hook"):
            call_after(replacements, Tensor, "register_post_accumulate_grad_hook", self._on_leaf_hook)

    @property
    def count(self) -> int:
        """How many Functions and gradient hooks the live graphs hold."""
        return len(self._of_contexts) + len(self._hooks) + len(self._leaf_hooks)

    def _on_leaf_hook(self, handle: Any, leaf: Tensor, hook: Any) -> None:
        self.note_leaves([leaf])

    def _wrap_attributes(self, replacements: Replacements) -> None:
        assign = engine.FUNCTION_NODE.__setattr__

        def __setattr__(ctx: Any, name: str, value: Any) -> None:
            assign(ctx, name, value)
            if in_dynamo():
                return
            if name == engine.TO_SAVE:
                self._pack_hook.for_function_until = self._saves.count + len(value or ())
                self._pack_hook.function = id(ctx)
            elif name not in engine.AUTOGRADS_OWN and not is_atom(value) and replacements.live and not is_traced():
                with our_code():
                    self._on_kept(ctx, name, value)

        replacements.replace(engine.FUNCTION_NODE, "__setattr__", __setattr__)

    def _on_kept(self, ctx: Any, name: str, value: Any) -> None:
        callback, reference, place = self._of_contexts.get(id(ctx), _UNKNOWN)
        if callback is None and reference is not None and name != engine.MARKED_DIRTY:
            callback = self._calls.add(Kind.FUNCTION, self._place(engine.function_of(ctx).backward))
            self._of_contexts[id(ctx)] = callback, reference, place
            self._callbacks.begin_function(True, callback, sys._getframe(2).f_back)
        if callback is not None and tensors_among([value]):
            self.functions.keeps_tensors[engine.function_of(ctx)] = True
        if callback is not None and callback.state is not None:
            if name == engine.MARKED_DIRTY:
                callback.state.note_dirty(tensors_among([value]))
            else:
                callback.state.add([value])
            if callback.kind is Kind.CHECKPOINT and name == "run_function" and not any(ctx.needs_input_grad):
                self._loop.wiring.note_checkpoint_without_graph(value, callback.place)

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Their hooks outlive any forward, so they are left as they are."""
        for leaf in leaves:
            for hooks in filter(None, (hooks_of(leaf), post_accumulate_hooks_of(leaf))):
                self._leaf_hooks[id(hooks)] = hooks
            if handed := post_accumulate_hooks_of(leaf):
                self._handed_to[id(handed)] = storage_key(leaf)

    def check_functions(self) -> None:
        """A global that a Function names may have been given a tensor since the Function was first seen."""
        for function, holds_nothing in list(self._holds_nothing.items()):
            if holds_nothing and not _holds_nothing(function):
                self._holds_nothing[function] = False
                self._loop.running.forbid_repairs(_NEW_GLOBAL.format(function=function.__name__))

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
        return self._callbacks.place(SAVE_DEPTH) if self._pack_hook.is_watching else first_line_of(code)

    def _meet_if_trusted(self, code: Any) -> bool:
        if not _is_trusted(code):
            return False
        with our_code():
            module = module_being_hooked(function_behind(code))
            if module is not None:
                self._loop.shards.meet(module)
        return True

    def _on_function(self, ctx: Any) -> None:
        if is_traced():
            return
        try:
            function, callback = engine.function_of(ctx), None
            is_plain = self._holds_nothing.get(function)
            builds_graph = torch.is_grad_enabled() and (is_plain or not self._meet_if_trusted(function))
            if builds_graph:
                callback = None if is_plain else self._callback_for(ctx, function, is_new=is_plain is None)
                place = self._callbacks.place(SAVE_DEPTH) if self._pack_hook.is_watching else NOWHERE
                known, key = self._of_contexts, id(ctx)
                known[key] = callback, weakref.ref(ctx, lambda _: known.pop(key, None)), place
                self._pack_hook.note_forward()
            if callback is not None or self._callbacks.thread.function is not None:
                self._callbacks.begin_function(builds_graph, callback, sys._getframe(1).f_back)
            if (builds_graph or self._saves.checksums.is_on) and not engine.in_transform():
                self.functions.before_forward(ctx, function, callback)
        except Exception as error:
            raise_as_ours(error)

    def _callback_for(self, ctx: Any, function: Any, is_new: bool) -> Callback | None:
        if self._knows_checkpoints and is_checkpoints(function):
            return self._calls.add(Kind.CHECKPOINT, self._callbacks.place(SAVE_DEPTH), (), ctx)
        recomputes = _recomputes(function)
        if is_new and self._holds_nothing.setdefault(function, not recomputes and _holds_nothing(function)):
            return None
        return self._calls.add(Kind.FUNCTION, self._place(function.backward), (), ctx if recomputes else None)

    def _run_function(self, apply: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...]) -> Any:
        callback, reference, place = self._of_contexts.get(id(ctx), _UNKNOWN)
        if reference is not None and (self._saves.checksums.is_on or self.shared_gradients.books) and not is_traced():
            return self._run_as_suspect(apply, ctx, gradients, callback, place)
        if callback is None and reference is not None and not self._saves.damaged.references:
            return apply(ctx, *gradients)
        return self._run_callback(apply, ctx, gradients, callback)

    def _run_as_suspect(
        self, apply: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...], callback: Callback | None, place: Place
    ) -> Any:
        """See NOTE [ Checksums ]. The backward is handed its saved tensors later, if it asks for them."""
        function, thread = engine.function_of(ctx), self._saves.thread
        write = functools.partial(_write_by, f"{function.__name__}.backward", function.backward)
        with our_code():
            finishes = [self.shared_gradients.watch(gradients, ctx, place, write)]
        outer, thread.suspect = thread.suspect, (write, finishes)
        try:
            if callback is None and not self._saves.damaged.references:
                return apply(ctx, *gradients)
            return self._run_callback(apply, ctx, gradients, callback)
        finally:
            thread.suspect = outer
            with our_code():
                for finish in filter(None, finishes):
                    finish()

    def _run_callback(
        self, apply: Callable[..., Any], ctx: Any, gradients: tuple[Any, ...], callback: Callback | None
    ) -> Any:
        if callback is None or not callback.kept:
            return self._run_backward(apply, ctx, gradients, callback, [])
        with self.functions.kept.restored(callback, ctx) as copies:
            return self._run_backward(apply, ctx, gradients, callback, copies)

    def _run_backward(
        self,
        apply: Callable[..., Any],
        ctx: Any,
        gradients: tuple[Any, ...],
        callback: Callback | None,
        copies: list[Any],
    ) -> Any:
        function = engine.function_of(ctx)
        if callback is None:
            if is_traced() or _is_trusted(function):
                return apply(ctx, *gradients)
            callback = self._callbacks.add(Kind.FUNCTION, self._place(function.backward))
            callback.retire()  # nothing was logged for it
        is_torchs = engine.is_torchs(function)
        attributes = vars(ctx)
        call = self._calls.begin(callback, sys._getframe(), attributes.values, None if is_torchs else function)
        call.copies_of_leaves += copies
        try:
            if callback.recomputes:
                call.gradients = [0 if it is None else id(it) for it in gradients]
                call.returns = callback.forward and Returns(code_of(function.backward), self._callbacks.thread.calls)
            elif not is_torchs and self._callbacks.log.latest_to_weight > callback.serial and _keeps_module(ctx):
                self._calls.recomputations.follow_reads(call)
            if attributes and (call.held or self._loop.shards.latest) and (callback.recomputes or not is_torchs):
                with our_code():
                    kept, recomputations = tensors_among(attributes.values()), self._calls.recomputations
                    recomputations.note_kept(call, kept)
                    if callback.recomputes:
                        recomputations.note_unpacked(call, [item for item in kept if item.requires_grad])
            return HOOK_STACK.call(apply, ctx, *gradients)
        finally:
            self._calls.end(call)

    def _as_callback(self, replacements: Replacements, hook: Any) -> Any:
        if not callable(hook) or is_traced() or self._meet_if_trusted(hook):
            return hook
        with our_code():
            callback = self._calls.add(Kind.HOOK, self._place(hook), [hook])
            self._hooks.add(callback)

        def run(*gradients: Any) -> Any:
            if is_traced() or not replacements.live:
                return hook(*gradients)
            if engine.is_accumulating(gradients):
                callback.retire()
            call = self._calls.begin(callback, sys._getframe(), lambda: (hook,))
            finish = None
            try:
                if self.shared_gradients.books:
                    with our_code():
                        write = functools.partial(_write_by, "hook", function_behind(hook))
                        finish = self.shared_gradients.watch(gradients, None, callback.place, write)
                return HOOK_STACK.call(hook, *gradients)
            finally:
                self._calls.end(call)
                if finish is not None:
                    with our_code():
                        finish()

        with contextlib.suppress(AttributeError):
            functools.update_wrapper(run, hook)
        return run


def _holds_nothing(function: Any) -> bool:
    return (
        engine.is_torchs(function)
        or storages_held([getattr(function, name, None) for name in ("backward", "vjp")]) == set()
    )


def _recomputes(function: Any) -> bool:
    """Whether its backward looks like a checkpoint's."""
    backward = function.backward
    while hasattr(backward, "__wrapped__"):
        backward = backward.__wrapped__
    return not _BUILDS_A_GRAPH.isdisjoint(getattr(getattr(backward, "__code__", None), "co_names", ()))


def _keeps_module(ctx: Any) -> bool:
    return any(issubclass(type(value), torch.nn.Module) for value in vars(ctx).values())


def _write_by(operation: str, function: Any) -> Write:
    return Write(operation, first_line_of(function))


def _is_trusted(code: Any) -> bool:
    """Our own hooks, and those of DDP, FSDP and DeepSpeed, hold all of a model but compute no gradient from it."""
    return str(getattr(function_behind(code), "__module__", "")).startswith(_TRUSTED_MODULES)
