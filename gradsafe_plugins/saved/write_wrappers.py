"""This module wraps torch's in-place methods, `.data` and storages, so that each write first calls `writes.py`.

One set of wrappers serves checker after checker. To make them anew would be most of what a short checker costs, and
pytest starts one for each test.
"""

from __future__ import annotations

import functools
import operator
import sys
from types import SimpleNamespace
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import call_before, in_dynamo, is_traced
from gradsafe_plugins._torch.entry_points import EntryPoint
from gradsafe_plugins._torch.sharding import is_engines
from gradsafe_plugins._torch.tensors import DATA, geometry, set_data, storage_classes, storage_key, without_overrides
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.gradients import CLEARING_OPERATIONS
from gradsafe_plugins.saved.function_wrappers import wrap_functions
from gradsafe_plugins.saved.writes import Writes
from gradsafe_plugins.source.callees import Use, bytecode_of

_AT_REST: Any = SimpleNamespace(quiet_at=0, count=0, tracking=False, before_call=lambda *write: None)
_latest: list[_Wrappers] = []  # one, or none


def wrap_writes(replacements: Replacements, writes: Writes) -> Callable[[], None]:
    """Install the wrappers. Return what to call once the program has imported more modules."""
    originals = [getattr(owner, name) for owner, name, _ in entry_points.methods()]
    # Someone may have changed a method. Theirs may call a wrapper of the old set, which must stay at rest.
    if not _latest or not all(map(operator.is_, originals, _latest[0].originals)):
        _latest[:] = [_Wrappers(originals)]
    wrappers = _latest[0]
    replacements.after_restoring(lambda: wrappers.serve(_AT_REST, _AT_REST, _AT_REST, _AT_REST))
    wrappers.serve(writes, writes.thread, writes.saves, writes.loop.gradients)
    for owner, name, wrapper in wrappers.methods:
        replacements.replace(owner, name, wrapper)
    follow_imports = wrap_functions(replacements, wrappers.wrap)
    _wrap_data(replacements, writes)
    for owner in storage_classes():
        call_before(replacements, owner, "resize_", writes.before_resize, count=2)
        for name in {"data_ptr", "copy_", "fill_", "__setitem__"}.intersection(dir(owner)):
            call_before(replacements, owner, name, writes.before_pointer)
    return follow_imports


class _Wrappers:
    """These wrappers are written by hand, since they run for each write. They pass every call on until `serve`."""

    def __init__(self, originals: list[Any]) -> None:
        self.originals = originals
        # All the wrappers share these variables, since a write cannot afford to look up attributes.
        writes = thread = saves = gradients = _AT_REST

        def serve(*parts: Any) -> None:
            nonlocal writes, thread, saves, gradients
            writes, thread, saves, gradients = parts

        def wrap(original: Callable[..., Any], entry: EntryPoint) -> Any:
            may_clear = entry.operation in CLEARING_OPERATIONS
            writes_first, is_operator, is_norm = entry.writes_first, entry.is_operator, entry.operation == "batch_norm"
            is_pointer = entry.operation == entry_points.POINTER

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if in_dynamo():
                    return original(*args, **kwargs)
                if thread.quiet_at == saves.count and not (may_clear and gradients.tracking):
                    finish = None
                elif writes_first:
                    finish = None if writes.passes(entry, args, kwargs) else writes.before_call(entry, args, kwargs)
                elif is_pointer:
                    finish = writes.before_pointer(args[0])
                elif is_norm:
                    finish = writes.passes_norm(args, id(sys._getframe())) or writes.before_call(entry, args, kwargs)
                elif is_operator and entry_points.only_reads(args[0]):
                    finish = None
                else:
                    finish = writes.before_call(entry, args, kwargs)
                try:
                    return original(*args, **kwargs)  # one line for all cases: jit.trace compares source lines
                finally:
                    if finish is not None:
                        finish()

            return functools.update_wrapper(wrapper, original)

        self.serve, self.wrap = serve, wrap
        self.methods = []
        for (owner, name, entry), original in zip(entry_points.methods(), originals):
            wrapper = wrap(original, entry)
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"  # for pickle
            self.methods.append((owner, name, wrapper if entry.is_operator else _Method(original, wrapper)))


class _Method:
    """A tensor gets the wrapper. The class gives torch's own method, except to code that is about to call it.

    A `__torch_function__` compares the function that it is given with `Tensor.add_`, whenever that was looked up.
    """

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper, self._bind = original, wrapper, wrapper.__get__

    def __get__(self, tensor: Any, kind: object = None) -> Any:
        if tensor is not None:
            return self._bind(tensor)
        caller = sys._getframe().f_back
        is_called = caller is not None and bytecode_of(caller.f_code).use_at(caller.f_lasti) is not Use.OTHER
        return self._wrapper if is_called else self.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Equal torch's own method, since Dynamo compares them to learn whether a subclass overrides it."""
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _wrap_data(replacements: Replacements, writes: Writes) -> None:
    gradients, wiring = writes.loop.gradients, writes.loop.wiring
    by_parameter, get_data = gradients.by_parameter, DATA.__get__

    def assign(tensor: Tensor, value: Tensor) -> None:
        if not is_traced() and replacements.live and isinstance(value, Tensor):
            caller = sys._getframe().f_back
            with our_code(), without_overrides():
                # Not at the tail of `tensor.data += ...`, nor where an engine gathers a weight.
                is_same = storage_key(tensor) == storage_key(value) and geometry(tensor) == geometry(value)
                if not is_same and not (value.numel() and is_engines(caller)):
                    writes.before_rebind(tensor, value)
        set_data(tensor, value)

    def read(tensor: Tensor) -> Any:
        if not in_dynamo() and replacements.live:
            gradients.aliases += id(tensor) in by_parameter
            if wiring.unmoved:
                wiring.note_alias(tensor)
        return get_data(tensor)

    replacements.replace(Tensor, "data", _DataProperty(read, assign))


class _DataProperty(property):
    """This stands in for `Tensor.data`. Torch names `Tensor.data.__get__` to `__torch_function__` handlers."""

    def __init__(self, read: Callable[[Tensor], Any], assign: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(read, assign)
        self.__name__ = "data"
        self.__dict__.update(__get__=DATA.__get__, __set__=DATA.__set__)
