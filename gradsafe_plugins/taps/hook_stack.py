"""Keeps our saved-tensor hooks on top of each thread's stack, composed with whatever lies beneath."""

from __future__ import annotations

import threading
from typing import Any, Callable

from gradsafe_plugins._torch.engine import on_engine_thread
from gradsafe_plugins._torch.hooks import NESTS, UNKNOWN_PAIR, Pair, Stack, hooks_are_allowed, tap_stack
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.layers import Layer, Layers

_EARLIER_HOOKS = "saved-tensor hooks were active before gradsafe started; saves under them were not watched"
_TRANSFORMS = "torch.func transforms allow no saved-tensor hooks, so what they save was not watched"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.ours: Pair | None = None  # the pair of ours that is on top
        self.scopes = 0
        self.in_engine = False  # within a backward, where only readers and scopes need hooks
        self.disabled = False  # inside torch.func
        self.blocked = False  # under hooks that predate us and that this torch does not let us see
        self.borrows = on_engine_thread()  # its hooks are handed to it anew for each node
        self.changes = 0  # that such a thread has made and not yet undone


class HookStack:
    """Our own pair is on inside scopes, and with `everywhere` also on the thread that started us."""

    def __init__(self, ours: Pair, layers: Layers, on_blind: Callable[[str], None]) -> None:
        self.was_disabled = False  # so that some slots may have been filled without us
        self._ours = ours
        self._layers = layers
        self._on_blind = on_blind
        self._thread = _Thread()
        self._owner = threading.current_thread()
        self._everywhere = False
        self._closed = True
        self._hooked: set[threading.Thread] = set()
        self._replacements = Replacements()
        self._stack: Stack

    @property
    def is_on(self) -> bool:
        return self._thread.ours is not None

    @property
    def may_be_on(self) -> bool:
        """A thread of the engine's is handed its hooks unseen."""
        return self._thread.ours is not None or self._thread.borrows

    @property
    def is_blocked(self) -> bool:
        return self._thread.blocked

    def install(self) -> None:
        self._stack, self._closed = Stack(), False
        self._thread.borrows = False
        self._look()
        if self._thread.blocked:
            self._on_blind(_EARLIER_HOOKS)
        tap_stack(
            self._replacements,
            push=self._on_push,
            pop=self._on_pop,
            top=self._on_top,
            disable=self._on_disable,
            enable=self._on_enable,
        )
        self.sync()

    def remove(self) -> None:
        """Only a thread can take its own hooks off. The taps stay until each has, at its next save or change."""
        self._closed = True
        self.sync()

    def set_everywhere(self, everywhere: bool) -> None:
        self._everywhere = everywhere
        self.sync()

    def sync(self) -> None:
        """Bring this thread's hooks in line with what is wanted. Inside a backward, only balanced changes last."""
        thread = self._thread
        if thread.borrows and not thread.changes:
            return
        everywhere = self._everywhere and not thread.in_engine and threading.current_thread() is self._owner
        if self._closed or thread.disabled or thread.blocked or not (thread.scopes or thread.layers or everywhere):
            self._step_aside()
        elif thread.ours is None:
            if not NESTS and thread.layers:
                self._stack.pop()
            thread.ours = thread.layers[-1].ours if thread.layers else self._ours
            self._stack.push(*thread.ours)
            if not thread.borrows:
                self._hooked.add(threading.current_thread())
        if self._closed:
            self._hooked.discard(threading.current_thread())  # again, in case Ctrl-C cut stepping aside short
            if not any(hooked.is_alive() for hooked in list(self._hooked)):
                self._replacements.restore()

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with our hooks on."""
        thread = self._thread
        self._begin_change()
        thread.scopes += 1
        try:
            self.sync()
            return function(*args, **kwargs)
        finally:
            thread.scopes -= 1
            self._end_change()

    def without_ours(self, action: Callable[[], None]) -> None:
        """Does nothing under someone else's hooks."""
        if not self._thread.layers and not self._thread.blocked:
            self.launch(action, hooked=False)

    def launch(self, run: Callable[[], Any], hooked: bool) -> Any:
        """Run the engine. It copies the hooks for each node, so they are on only where its nodes save tensors."""
        thread = self._thread
        if thread.ours is None and not hooked and not thread.borrows:
            return run()
        self._begin_change()
        before = thread.scopes, thread.in_engine
        try:
            thread.scopes, thread.in_engine = int(hooked), True
            self.sync()
            state = dict(vars(thread))
            thread.changes = 0
            try:
                return run()
            finally:
                vars(thread).update(state)  # meanwhile it may have served other backwards
        finally:
            thread.scopes, thread.in_engine = before
            self._end_change()

    def _begin_change(self) -> None:
        thread = self._thread
        if thread.borrows and not thread.changes and not self._closed:
            self._look()
        thread.changes += 1

    def _end_change(self) -> None:
        # A borrowed pair is put back: on old torch, the thread would otherwise drop a reference that it never took.
        try:
            self.sync()
        finally:
            self._thread.changes = max(self._thread.changes - 1, 0)

    def _look(self) -> None:
        """Learn this thread's state from torch."""
        thread = self._thread
        thread.disabled = not hooks_are_allowed()
        top = None if thread.disabled else self._stack.top()
        layer = top and getattr(top[0], "__self__", None)
        thread.layers, thread.ours, thread.scopes, thread.blocked = [], None, 0, top is UNKNOWN_PAIR
        if top is None or thread.blocked:
            return
        if top[0] is self._ours[0]:
            thread.ours, thread.scopes = self._ours, 1
        elif isinstance(layer, Layer):
            thread.ours, thread.layers = top, [layer]
        else:
            thread.layers = [self._layers.over(top)]

    def _step_aside(self) -> None:
        thread = self._thread
        if thread.ours is not None:
            thread.ours = None
            self._stack.pop()
            self._hooked.discard(threading.current_thread())
            if not NESTS and thread.layers:
                self._stack.push(*thread.layers[-1].theirs)

    def _on_push(self, push: Callable[..., None], *theirs: Any) -> None:
        self._begin_change()
        self._step_aside()
        try:
            push(*theirs)
            try:
                with our_code():
                    self._thread.layers.append(self._layers.over((theirs[0], theirs[1])))
            except BaseException:
                self._stack.pop()
                raise
        except BaseException:
            self._end_change()
            raise
        self.sync()

    def _on_pop(self, pop: Callable[[], None]) -> None:
        thread = self._thread
        self._step_aside()
        try:
            pop()
            thread.blocked = False
            if thread.layers:
                with our_code():
                    thread.layers.pop().close()
        finally:
            self._end_change()

    def _on_top(self, top: Callable[..., Pair | None], *args: Any) -> Pair | None:
        found = top(*args)
        layer = found and getattr(found[0], "__self__", None)
        if isinstance(layer, Layer):
            return layer.theirs
        return None if found is not None and found[0] is self._ours[0] else found

    def _on_disable(self, disable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        thread = self._thread
        if not hooks_are_allowed():
            disable(*args, **kwargs)
            return
        self._begin_change()
        if thread.ours is not None and not self._closed and not thread.layers and "torch.func" in str(args):
            self._on_blind(_TRANSFORMS)
        self._step_aside()
        try:
            disable(*args, **kwargs)
        except BaseException:
            self._end_change()
            raise
        thread.disabled = self.was_disabled = True
        self.sync()

    def _on_enable(self, enable: Callable[[], None]) -> None:
        enable()
        if self._thread.disabled:
            self._thread.disabled = False
            self._end_change()
