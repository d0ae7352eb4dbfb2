"""This module keeps our saved-tensor hooks on top of each thread's stack, composed with whatever lies beneath.

`tracker.py` switches it on, and session/ starts each backward through it.

NOTE [ Hooks on every thread ]

1. Torch keeps a stack of hooks for each thread, and runs only the innermost pair. So when the program pushes a pair,
   ours goes on top of it and calls it (`other_hooks.py`).
2. Only a thread can change its own stack. One that starts while a checker runs gets our hooks as it starts. An older
   thread gets them at its first backward, step or `zero_grad`.
3. Our hooks step aside inside `torch.func`, which refuses them, and PyTorch's own check is then in force. They also
   leave a thread that only runs forwards while another trains: torch raises if a weight is stepped during a pack hook.
4. They are off while the engine runs, since it would copy them for each node, except inside a Function or hook.
5. A thread may outlive its checker with our hooks on. So there is one `HookStack` in a process, and its wrappers stay
   until every such thread has ended, or has taken the hooks off at its next save.

    with Checker():
        pool.submit(train).result()    # the pool's thread starts here, and is checked like any other
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from typing import Any, Callable, Iterator

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.dynamo import wrap_tracing
from gradsafe_plugins._torch.engine import on_engine_thread
from gradsafe_plugins._torch.hooks import (
    NESTS,
    UNKNOWN_PAIR,
    Pair,
    Stack,
    hooks_are_allowed,
    make_up_for_pop,
    wrap_stack,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.other_hooks import OtherHooks, compose
from gradsafe_plugins.saved.pack_hook import PackHook

_EARLIER_HOOKS = "saved-tensor hooks were active before gradsafe started; tensors saved under them were not checked"
_TRANSFORMS = "torch.func transforms allow no saved-tensor hooks, so what they save was not checked"
_ONLY_FORWARDS = "a thread ran forward passes while another one trained; what it saved was not checked"
# The threads of these modules never train, and some live until the process ends.
_SERVICE_THREADS = (
    "tqdm.",
    "torch.utils.data.",
    "multiprocessing.queues",
    "tensorboard.",
    "concurrent.futures.process",
    "torch._inductor.",
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.others: list[OtherHooks] = []  # the pairs that the program has pushed
        self.ours: Pair | None = None  # gradsafe's pair, while it is on top of the stack
        self.in_engine = False  # within a backward, and outside any callback
        self.disabled = False  # inside torch.func
        self.is_compiling = False
        self.blocked = False  # under hooks from before the checker, which torch before 2.8 cannot show
        self.borrows = on_engine_thread()  # an engine thread, which is handed its hooks anew for each node
        self.changes = 0  # how many changes to the stack are open; an engine thread must undo them all
        self.known_to: Replacements | None = None  # equals `HookStack._replacements` while these fields are current


class HookStack:
    """This class pushes and pops our hooks, for one checker at a time."""

    def __init__(self) -> None:
        self.was_disabled = False  # some tensors may have been saved without our hooks
        self._calls: Calls | None = None
        self._is_on = False
        self._thread = _Thread()
        self._hooked: set[threading.Thread] = set()
        self._most_hooked = 1
        self._replacements: Replacements | None = None
        self._stack: Stack

    @property
    def is_blocked(self) -> bool:
        return self._thread.blocked

    def serve(self, replacements: Replacements, calls: Calls) -> None:
        """Follow each thread's stack until `replacements` are restored. Our hooks are not pushed until `switch_on`."""
        replacements.after_restoring(self._release)
        self._calls, self.was_disabled, self._most_hooked = calls, False, 1
        self._thread.borrows = False
        if self._replacements is None:
            self._stack, self._replacements = Stack(), Replacements()
            wrap_stack(self._replacements, push=self._on_push, pop=self._on_pop, top=self._on_top)
            wrap_stack(self._replacements, disable=self._on_disable, enable=self._on_enable)
        self.sync()
        if self._thread.blocked:
            calls.saves.on_blind(_EARLIER_HOOKS)
        replacements.wrap(threading.Thread, "start", self._start_thread)
        wrap_tracing(replacements, self._while_compiling)

    def _release(self) -> None:
        self._calls = None
        self.sync()

    def switch_on(self, replacements: Replacements) -> None:
        replacements.after_restoring(self.sync)
        replacements.replace(self, "_is_on", True)
        self.sync()

    def leave_thread(self) -> None:
        """Take our hooks off this thread until it trains."""
        if self._calls is not None:
            self._calls.loop.running.thread.trains, self.was_disabled = False, True
            self._calls.saves.on_blind(_ONLY_FORWARDS)
            self.sync()

    def _start_thread(self, start: Callable[[Any], None], thread: Any) -> None:
        modules = type(thread).__module__, str(getattr(getattr(thread, "_target", None), "__module__", ""))
        if thread.ident is None and not any(module.startswith(_SERVICE_THREADS) for module in modules):
            running = self._calls and self._calls.callbacks.thread.calls
            thread.run = functools.partial(self._run_thread, thread, vars(thread).get("run"), running)
        start(thread)

    def _run_thread(self, thread: Any, own_run: Callable[[], None] | None, running: Any) -> None:
        if running and self._calls:  # a callback started this thread, as a recomputed DataParallel does
            self._calls.callbacks.thread.calls = running
            self._calls.loop.running.thread.backward = next(reversed(self._calls.callbacks.backwards), None)
        del thread.run
        if own_run is not None:
            thread.run = own_run
        self._thread.known_to = self._replacements  # its stack is empty
        try:
            self.sync()
            thread.run()
        finally:
            self._thread.disabled = True
            self.sync()

    def sync(self) -> None:
        """Push or pop our hooks to suit this thread's state. On an engine thread, act only within an open change."""
        thread, calls = self._thread, self._calls
        if (thread.borrows and not thread.changes) or self._replacements is None:
            return
        if thread.known_to is not self._replacements and calls is not None:
            self._look(calls)
        wanted = None
        if calls is not None and self._is_on and not (thread.disabled or thread.is_compiling or thread.blocked):
            if thread.others and thread.others[-1].calls is not calls:
                thread.others[-1] = compose(calls, thread.others[-1].theirs)  # composed for an earlier checker
            is_off = thread.in_engine or calls.loop.running.thread.trains is False
            wanted = thread.others[-1].ours if thread.others else None if is_off else calls.pack_hook.pair
        if wanted is not thread.ours:
            self._step_aside()
            if wanted is not None:
                if not NESTS and thread.others:
                    self._stack.pop()
                self._switch(wanted, is_on=True)
                if not thread.borrows:
                    self._hooked.add(threading.current_thread())
        if calls is None:
            self._remove_wrappers()

    def _remove_wrappers(self) -> None:
        if not self._thread.borrows:
            self._hooked.discard(threading.current_thread())  # in case Ctrl-C interrupted `_step_aside`
        if self._replacements is not None and not any(hooked.is_alive() for hooked in list(self._hooked)):
            self._replacements.restore()
            self._replacements = None
            self._hooked.clear()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a callback with our hooks on."""
        thread = self._thread
        self._begin_change()
        before, thread.in_engine = thread.in_engine, False
        try:
            self.sync()
            return function(*args)
        finally:
            thread.in_engine = before
            self._end_change()

    def without_ours(self, action: Callable[[], None]) -> None:
        """Call `action` with no hooks on. Under someone else's hooks, do not call it at all."""
        if not self._thread.others and not self._thread.blocked:
            self.launch(action, hooked=False)

    @contextlib.contextmanager
    def _while_compiling(self) -> Iterator[None]:
        thread = self._thread
        self._begin_change()
        before, thread.is_compiling = thread.is_compiling, True
        try:
            self.sync()
            yield
        finally:
            thread.is_compiling = before
            self._end_change()

    def launch(self, run: Callable[[], Any], hooked: bool) -> Any:
        """Call `run`, which starts the engine. With `hooked`, our hooks stay on, for nodes that save tensors."""
        thread = self._thread
        if len(self._hooked) > self._most_hooked:
            self._most_hooked = len(self._hooked)
            time.sleep(0.02)  # let a new thread that only runs forwards drop our hooks before the step (rule 3)
        self._begin_change()
        before = thread.in_engine
        try:
            thread.in_engine = not hooked
            self.sync()
            state, depth = dict(vars(thread)), len(thread.others)
            thread.changes = 0
            try:
                return run()
            finally:
                vars(thread).update(state)  # this thread may have run nodes of other backwards meanwhile
                while len(thread.others) > depth:  # the engine drops hooks that a callback has left on
                    thread.others.pop().close()
                    make_up_for_pop(thread.ours)
        finally:
            thread.in_engine = before
            self._end_change()

    def _begin_change(self) -> None:
        thread = self._thread
        is_unknown = thread.known_to is not self._replacements or (thread.borrows and not thread.changes)
        if is_unknown and self._calls is not None:
            self._look(self._calls)
        thread.changes += 1

    def _end_change(self) -> None:
        # An engine thread gets its pair back: before torch 2.5, it would otherwise drop a reference it never took.
        try:
            self.sync()
        finally:
            self._thread.changes = max(self._thread.changes - 1, 0)

    def _look(self, calls: Calls) -> None:
        """Fill in this thread's `_Thread` from the pair that is on top of torch's stack."""
        thread = self._thread
        thread.known_to, thread.disabled = self._replacements, not hooks_are_allowed()
        top = None if thread.disabled else self._stack.top()
        owner = top and getattr(top[0], "__self__", None)
        thread.others, thread.ours, thread.blocked = [], None, top is UNKNOWN_PAIR
        thread.in_engine = thread.borrows and not isinstance(owner, PackHook)
        if top is None or thread.blocked:
            return
        if isinstance(owner, PackHook):
            thread.ours = owner.pair
        elif isinstance(owner, OtherHooks):
            thread.ours, thread.others = owner.ours, [owner]
        else:
            thread.others = [compose(calls, top)]

    def _step_aside(self) -> None:
        """Pop our pair, if it is on top, so that the stack is as the program left it."""
        thread = self._thread
        if thread.ours is not None:
            self._switch(thread.ours, is_on=False)
            if not thread.borrows:
                self._hooked.discard(threading.current_thread())
            if not NESTS and thread.others:
                self._stack.push(*thread.others[-1].theirs)

    def _switch(self, ours: Pair, is_on: bool) -> None:
        """Push or pop our pair. Ctrl-C may come on either side of torch's call, and then only torch knows the state."""
        try:
            self._thread.ours = ours if is_on else None
            if is_on:
                self._stack.push(*ours)
            else:
                self._stack.pop()
        except BaseException:
            top = self._stack.top()
            self._thread.ours = ours if top and top[0] == ours[0] else None
            raise

    def _on_push(self, push: Callable[..., None], *theirs: Any) -> None:
        self._begin_change()
        self._step_aside()
        try:
            push(*theirs)
            try:
                with our_code():
                    pair, calls = (theirs[0], theirs[1]), self._calls if self._is_on else None
                    self._thread.others.append(OtherHooks(None, pair) if calls is None else compose(calls, pair))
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
            if thread.others:
                with our_code():
                    thread.others.pop().close()
        finally:
            self._end_change()

    def _on_top(self, top: Callable[..., Pair | None], *args: Any) -> Pair | None:
        found = top(*args)
        owner = found and getattr(found[0], "__self__", None)
        return owner.theirs if isinstance(owner, OtherHooks) else None if isinstance(owner, PackHook) else found

    def _on_disable(self, disable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        thread = self._thread
        if not hooks_are_allowed():
            disable(*args, **kwargs)
            return
        self._begin_change()
        if self._calls and thread.ours is not None and not thread.others and "torch.func" in str(args):
            self._calls.saves.on_blind(_TRANSFORMS)
        self._step_aside()
        try:
            disable(*args, **kwargs)
        finally:  # under the program's hooks torch raises, and leaves hooks disabled all the same
            thread.disabled = self.was_disabled = True
            self.sync()

    def _on_enable(self, enable: Callable[[], None]) -> None:
        enable()
        if self._thread.disabled:
            self._thread.disabled = False
            self._end_change()


HOOK_STACK = HookStack()
