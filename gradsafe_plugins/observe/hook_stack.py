"""Keeps our saved-tensor hooks on top of each thread's stack, composed with whatever lies beneath."""

from __future__ import annotations

import threading
from typing import Any, Callable, Tuple

import torch

from gradsafe_plugins.observe.compilers import is_traced
from gradsafe_plugins.observe.patches import Patches

Hooks = Tuple[Callable[[Any], Any], Callable[[Any], Any]]

_autograd: Any = torch._C._autograd
_NESTS = hasattr(_autograd, "_push_saved_tensors_default_hooks")  # torch 1.10 holds one pair only
_PUSH = "_push_saved_tensors_default_hooks" if _NESTS else "_register_saved_tensors_default_hooks"
_POP = "_pop_saved_tensors_default_hooks" if _NESTS else "_reset_saved_tensors_default_hooks"
_TOP = "_top_saved_tensors_default_hooks"


class Layer:
    """A pair of someone else's hooks, and the pair of ours that stands in for it."""

    def __init__(self, theirs: Hooks, ours: Hooks, on_exit: Callable[[], None] = lambda: None) -> None:
        self.theirs = theirs
        self.ours = ours
        self.on_exit = on_exit


class _Thread(threading.local):
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.on_top = False
        self.scopes = 0
        self.disabled = False  # inside torch.func
        self.blocked = False  # under hooks that predate us and that this torch does not let us see


class HookStack:
    def __init__(self, ours: Hooks, compose: Callable[[Hooks], Layer], on_blind: Callable[[str], None]) -> None:
        self.everywhere = False  # on the thread that started us; other threads are hooked only inside a scope
        self.backward_running = False
        self.saw_other_hooks = False
        self.thread = _Thread()
        self._ours = ours
        self._compose = compose
        self._on_blind = on_blind
        self._owner = threading.get_ident()
        self._push = getattr(_autograd, _PUSH)
        self._pop = getattr(_autograd, _POP)
        self._patches = Patches()

    def install(self) -> None:
        self._find_earlier_hooks()
        self._tap(_PUSH, self._on_push)
        self._tap(_POP, self._on_pop)
        self._tap(_TOP, self._on_top)
        self._tap("_saved_tensors_hooks_disable", self._on_disable)
        self._tap("_saved_tensors_hooks_enable", self._on_enable)

    def remove(self) -> None:
        self._patches.restore()
        self.sync()

    def sync(self) -> None:
        """Bring this thread's hooks in line with what is wanted. Inside a backward, only balanced changes last."""
        thread = self.thread
        wanted = (
            self._patches.live
            and not (thread.disabled or thread.blocked)
            and bool(
                thread.scopes
                or (self.everywhere and threading.get_ident() == self._owner)
                or (self.backward_running and thread.layers)  # a recomputation on one of the engine's threads
            )
        )
        if not wanted:
            self._step_aside()
        elif not thread.on_top:
            if not _NESTS:
                self._pop()
            self._push(*(thread.layers[-1].ours if thread.layers else self._ours))
            thread.on_top = True

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with our hooks on."""
        self.thread.scopes += 1
        try:
            self.sync()
            return function(*args, **kwargs)
        finally:
            self.thread.scopes -= 1
            self.sync()

    def _step_aside(self) -> None:
        thread = self.thread
        if thread.on_top:
            thread.on_top = False
            self._pop()
            if not _NESTS and thread.layers:
                self._push(*thread.layers[-1].theirs)

    def _tap(self, name: str, handler: Callable[..., Any]) -> None:
        original = getattr(_autograd, name, None)
        if original is None:
            return
        patches = self._patches

        def tap(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not patches.live:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        tap.__name__ = tap.__qualname__ = name
        tap.__module__ = _autograd.__name__
        patches.replace(_autograd, name, tap)

    def _on_push(self, push: Callable[..., None], *theirs: Any) -> None:
        self.saw_other_hooks = True
        self._step_aside()
        try:
            if not _NESTS and self.backward_running and not self.thread.layers:
                self._pop()  # an engine thread inherited our pair
            layer = self._compose((theirs[0], theirs[1]))
            push(*theirs)
            self.thread.layers.append(layer)
        finally:
            self.sync()

    def _on_pop(self, pop: Callable[[], None]) -> None:
        self._step_aside()
        try:
            pop()
            self.thread.blocked = False
            if self.thread.layers:
                self.thread.layers.pop().on_exit()
        finally:
            self.sync()

    def _on_top(self, top: Callable[..., Hooks | None], *args: Any) -> Hooks | None:
        found = top(*args)
        if found is None or not self.thread.on_top:
            return found
        return self.thread.layers[-1].theirs if self.thread.layers else None

    def _on_disable(self, disable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.thread.on_top and "torch.func" in str(args):
            self._on_blind("torch.func transforms allow no saved-tensor hooks, so what they save was not watched")
        self._step_aside()
        try:
            disable(*args, **kwargs)
            self.thread.disabled = True
        finally:
            self.sync()

    def _on_enable(self, enable: Callable[[], None]) -> None:
        enable()
        self.thread.disabled = False
        self.sync()

    def _find_earlier_hooks(self) -> None:
        self.thread.disabled = not getattr(_autograd, "_saved_tensors_hooks_is_enabled", lambda: True)()
        if hasattr(_autograd, _TOP):
            theirs = getattr(_autograd, _TOP)(True)
            if theirs is not None:
                self.saw_other_hooks = True
                self.thread.layers.append(self._compose(theirs))
        elif not self.thread.disabled and _hooks_are_active():
            self.saw_other_hooks = self.thread.blocked = True
            self._on_blind("saved-tensor hooks were active before gradsafe started; saves under them were not watched")


def _hooks_are_active() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        probe: Any = torch.ones(1, requires_grad=True).exp()
    try:
        probe.grad_fn._raw_saved_result.register_hooks(lambda tensor: None, lambda packed: None)
    except RuntimeError:
        return True
    return False
