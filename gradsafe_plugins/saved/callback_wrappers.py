"""This module wraps the ways in which Python code enters a graph, Functions and gradient hooks, and tells `calls.py`.

Most Functions can get at no tensor but those that they saved. So a Function is followed as a callback only if its
`backward` names something that holds a tensor, or once it keeps more than a number on its `ctx`.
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
from gradsafe_plugins._torch.hooks import function_behind, is_checkpoint_code
from gradsafe_plugins._torch.sharding import DEEPSPEED_HOOKS, module_being_hooked
from gradsafe_plugins._torch.tensors import hooks_of, post_accumulate_hooks_of, storage_key
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.callbacks import Callback, Kind, backwards_of
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.kept_tensors import record_kept, with_copies
from gradsafe_plugins.saved.recomputed_values import Returns
from gradsafe_plugins.saved.records import tensors_among
from gradsafe_plugins.saved.shared_gradients import SharedGradients
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.places import NOWHERE, SAVE_DEPTH, Place, first_line_of
from gradsafe_plugins.source.reach import is_atom, storages_held

Apply = Callable[..., Any]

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
    """This class notes when each callback is made, and runs it through `Calls`."""

    def __init__(self, calls: Calls) -> None:
        self.shared_gradients = SharedGradients(calls.saves)
        self._calls = calls
        self._loop = calls.loop
        self._callbacks = calls.callbacks
        self._pack_hook = calls.pack_hook
        self._saves = calls.saves
        # By the id of each Function's `ctx`: its callback, a weak reference to it, and where it was applied.
        # This is not stored on the `ctx`, since a Function may loop over the attributes there.
        self._of_contexts: dict[int, tuple[Callback | None, weakref.ref[Any], Place]] = {}
        self._hooks: weakref.WeakSet[Callback] = weakref.WeakSet()
        # By Function class: whether its backward names nothing that holds a tensor, and whether it puts one on `ctx`.
        self._holds_nothing: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
        self._keeps_tensors: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
        self._handed_to: dict[int, int] = {}  # the key of a leaf's storage, by the id of its post-accumulate hooks
        self._leaf_hooks: weakref.WeakValueDictionary[int, dict[int, Any]] = weakref.WeakValueDictionary()
        calls.loop.origins.checkpoint_at = self._checkpoint_at

    def _checkpoint_at(self, node: Any) -> Place | None:
        callback = self._of_contexts.get(id(node), _UNKNOWN)[0]
        return callback.place if callback is not None and callback.recomputes else None

    def install(self, replacements: Replacements) -> None:
        engine.wrap_functions(
            replacements, lambda ctx: self._on_function(ctx) if replacements.live else None, self._run_function
        )
        engine.wrap_node_hooks(replacements, functools.partial(self._as_callback, replacements))
        replacements.wrap(Tensor, "register_hook", functools.partial(self._register_hook, replacements), is_traced)
        replacements.after_restoring(self._of_contexts.clear)
        self._wrap_attributes(replacements)
        if hasattr(Tensor, "register_post_accumulate_grad_hook"):
            call_after(replacements, Tensor, "register_post_accumulate_grad_hook", self._on_leaf_hook)

    def _register_hook(self, replacements: Replacements, register: Apply, tensor: Tensor, hook: Any) -> Any:
        if torch.overrides.has_torch_function((tensor,)):
            return register(tensor, hook)  # `__torch_function__` calls this wrapper again
        if not tensor.is_leaf:
            return register(tensor, self._as_callback(replacements, hook))
        handle = register(tensor, hook)
        self.note_leaves([tensor])
        return handle

    @property
    def count(self) -> int:
        """Return how many Functions and gradient hooks the live graphs hold."""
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
        """Handle `ctx.name = value`, which makes the Function a callback, since its backward can read the value."""
        callback, reference, place = self._of_contexts.get(id(ctx), _UNKNOWN)
        if callback is None and reference is not None and name != engine.MARKED_DIRTY:
            callback = self._calls.add(Kind.FUNCTION, self._place(engine.function_of(ctx).backward))
            self._of_contexts[id(ctx)] = callback, reference, place
            self._callbacks.begin_function(True, callback, sys._getframe(2).f_back)
        if callback is not None and tensors_among([value]):
            self._keeps_tensors[engine.function_of(ctx)] = True
        if callback is not None and callback.state is not None:
            if name == engine.MARKED_DIRTY:
                callback.state.dirty.update(map(storage_key, tensors_among([value])))
            else:
                callback.state.add([value])
            if callback.kind is Kind.CHECKPOINT and name == "run_function" and not any(ctx.needs_input_grad):
                self._loop.wiring.note_checkpoint_without_graph(value, callback.place)

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Remember the hooks of these leaves. They outlive any forward, so they are not wrapped."""
        for leaf in leaves:
            for hooks in filter(None, (hooks_of(leaf), post_accumulate_hooks_of(leaf))):
                self._leaf_hooks[id(hooks)] = hooks
            if handed := post_accumulate_hooks_of(leaf):
                self._handed_to[id(handed)] = storage_key(leaf)

    def check_functions(self) -> None:
        """Forbid repairs if a global that a Function names has been given a tensor since its first call."""
        for function, holds_nothing in list(self._holds_nothing.items()):
            if holds_nothing and not _holds_nothing(function):
                self._holds_nothing[function] = False
                self._loop.running.forbid_repairs(_NEW_GLOBAL.format(function=function.__name__))

    def check_leaf_hooks(self, overwritten: set[int]) -> None:
        """Forbid repairs of the storages that a leaf's hook holds, since the hook may be meant to see new values."""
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
        """Return the user's frames, or in an iteration that is not checked closely the callback's own first line."""
        return self._callbacks.place(SAVE_DEPTH) if self._pack_hook.is_watching else first_line_of(code)

    def _note_if_trusted(self, code: Any) -> bool:
        """Return `_is_trusted(code)`. If FSDP or DeepSpeed is hooking a module with it, tell loop/ of that module."""
        if not _is_trusted(code):
            return False
        with our_code():
            module = module_being_hooked(function_behind(code))
            if module is not None:
                self._loop.shards.note_module(module)
        return True

    def _on_function(self, ctx: Any) -> None:
        """Note that a Function is being applied. This runs as the constructor of its `ctx`."""
        if is_traced():
            return
        try:
            function, callback = engine.function_of(ctx), None
            is_plain = self._holds_nothing.get(function)
            builds_graph = torch.is_grad_enabled() and (is_plain or not self._note_if_trusted(function))
            if builds_graph:
                callback = None if is_plain else self._callback_for(ctx, function, is_new=is_plain is None)
                place = self._callbacks.place(SAVE_DEPTH) if self._pack_hook.is_watching else NOWHERE
                known, key = self._of_contexts, id(ctx)
                known[key] = callback, weakref.ref(ctx, lambda _: known.pop(key, None)), place
                self._pack_hook.note_forward()
            if callback is not None or self._callbacks.thread.function is not None:
                self._callbacks.begin_function(builds_graph, callback, sys._getframe(1).f_back)
            if (builds_graph or self._saves.checksums.is_on) and not engine.in_transform():
                self._intercept_forward(ctx, function, callback)
        except Exception as error:
            raise_as_ours(error)

    def _callback_for(self, ctx: Any, function: Any, is_new: bool) -> Callback | None:
        if self._calls.knows_checkpoints and is_checkpoint_code(function):
            return self._calls.add(Kind.CHECKPOINT, self._callbacks.place(SAVE_DEPTH), (), ctx)
        recomputes = _recomputes(function)
        if is_new and self._holds_nothing.setdefault(function, not recomputes and _holds_nothing(function)):
            return None
        return self._calls.add(Kind.FUNCTION, self._place(function.backward), (), ctx if recomputes else None)

    def _intercept_forward(self, ctx: Any, function: Any, callback: Callback | None) -> None:
        """Follow a Function's forward if checksums are on, if it is new, or if it keeps tensors or recomputes."""
        is_compared = callback is not None and callback.recomputes and self._calls.values.is_on
        is_wanted = self._saves.checksums.is_on or self._keeps_tensors.get(function, True)
        if is_compared or (is_wanted and not engine.is_from_torch(function)):
            self._keeps_tensors.setdefault(function, False)
            self._callbacks.thread.starting = ctx
            engine.intercept_once(function, "forward", functools.partial(self._run_forward, function))

    def _run_forward(self, function: Any, forward: Apply, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Run a forward between checksums of its inputs. Then record what `ctx` keeps, or sum the outputs."""
        thread, checksums = self._callbacks.thread, self._saves.checksums
        ctx, thread.starting = thread.starting, None
        if ctx is None or engine.function_of(ctx) is not function:  # it was intercepted for another thread
            return forward(*args, **kwargs)
        with our_code():
            name, callback = f"{function.__name__}.forward", self._of_contexts.get(id(ctx), _UNKNOWN)[0]
            inputs = [] if engine.is_from_torch(function) else tensors_among(args)
            finish = checksums.suspect(inputs, lambda: Write(name, self._callbacks.place(MAX_STACK)))
        is_compared = callback and callback.recomputes and self._calls.values.is_on and any(ctx.needs_input_grad)
        returns = Returns(code_of(forward), self._callbacks.thread.calls) if is_compared else None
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
                self._calls.values.note_outputs(callback, result, returns, self._callbacks.place(SAVE_DEPTH))
            elif args and args[0] is ctx:
                self._record_kept(ctx, args[1:], result)
            else:
                engine.intercept_once(function, "setup_context", self._run_setup)
        return result

    def _run_setup(self, setup_context: Apply, args: tuple[Any, ...], kwargs: Any) -> None:
        setup_context(*args, **kwargs)
        with our_code():
            self._record_kept(*args)

    def _record_kept(self, ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
        callback = self._of_contexts.get(id(ctx), _UNKNOWN)[0]
        if callback is not None and not callback.recomputes and any(ctx.needs_input_grad):
            record_kept(self._pack_hook, callback, ctx, inputs, result)

    def _run_function(self, apply: Apply, ctx: Any, gradients: Any) -> Any:
        callback, reference, place = self._of_contexts.get(id(ctx), _UNKNOWN)
        if reference is not None and (self._saves.checksums.is_on or self.shared_gradients.graphs) and not is_traced():
            return self._run_as_suspect(apply, ctx, gradients, callback, place)
        if callback is None and reference is not None and not self._saves.damaged.references:
            return apply(ctx, *gradients)
        return self._run_callback(apply, ctx, gradients, callback)

    def _run_as_suspect(self, apply: Apply, ctx: Any, gradients: Any, callback: Callback | None, place: Place) -> Any:
        """Run a backward as a suspect (NOTE [ Checksums ]). Its saved tensors are summed when it asks for them."""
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

    def _run_callback(self, apply: Apply, ctx: Any, gradients: Any, callback: Callback | None) -> Any:
        if callback is None or not callback.kept:
            return self._run_backward(apply, ctx, gradients, callback, [])
        with with_copies(self._saves, callback, ctx) as copies:
            return self._run_backward(apply, ctx, gradients, callback, copies)

    def _run_backward(self, apply: Apply, ctx: Any, gradients: Any, callback: Callback | None, copies: Any) -> Any:
        function = engine.function_of(ctx)
        if callback is None:
            if is_traced() or _is_trusted(function):
                return apply(ctx, *gradients)
            callback = self._callbacks.add(Kind.FUNCTION, self._place(function.backward))
            callback.retire()  # no writes were logged for it, so `begin` must mark it as unlogged
        is_torchs = engine.is_from_torch(function)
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
        """Return a gradient hook wrapped so that it runs through `Calls`. A trusted hook is returned as it is."""
        if not callable(hook) or is_traced() or self._note_if_trusted(hook):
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
                if self.shared_gradients.graphs:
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
    return engine.is_from_torch(function) or storages_held(backwards_of(function)) == set()


def _recomputes(function: Any) -> bool:
    """Return whether a Function's backward switches gradients on, as a checkpoint's does."""
    backward = function.backward
    while hasattr(backward, "__wrapped__"):
        backward = backward.__wrapped__
    return not _BUILDS_A_GRAPH.isdisjoint(getattr(getattr(backward, "__code__", None), "co_names", ()))


def _keeps_module(ctx: Any) -> bool:
    return any(issubclass(type(value), torch.nn.Module) for value in vars(ctx).values())


def _write_by(operation: str, function: Any) -> Write:
    return Write(operation, first_line_of(function))


def _is_trusted(code: Any) -> bool:
    """Return whether this is code of gradsafe, DDP, FSDP or DeepSpeed, which computes nothing from what it holds."""
    return str(getattr(function_behind(code), "__module__", "")).startswith(_TRUSTED_MODULES)
