"""Wrappers on collectives and Triton launches, which write with no tensor method and move no version."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.collectives import Collective, Collectives
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.entry_points import COLLECTIVE, TRITON, launched
from gradsafe_plugins._torch.sharding import is_engines
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.saved.function_calls import FunctionCalls
from gradsafe_plugins.saved.writes import Writes
from gradsafe_plugins.source.triton_stores import stores_of

_KERNEL_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


class KernelWrappers:
    """Each announces what it is about to write, so that this is repaired like any other write."""

    def __init__(self, writes: Writes, functions: FunctionCalls, collectives: Collectives) -> None:
        self._writes = writes
        self._functions = functions
        self._collectives = collectives
        self._replacements: Replacements | None = None
        self._awaited: dict[str, str] = {}

    def install(self, replacements: Replacements) -> None:
        replacements.replace(self, "_awaited", dict(_KERNEL_CLASSES))
        replacements.replace(self, "_replacements", replacements)
        self._collectives.listen(replacements, self._before_collective)
        self.follow_imports()

    def follow_imports(self) -> None:
        for module in self._awaited.keys() & sys.modules.keys() if self._replacements else ():
            kind = getattr(sys.modules[module], self._awaited[module], None)
            if hasattr(kind, "run") and self._replacements is not None:
                self._wrap_run(self._replacements, kind)
                del self._awaited[module]

    def _before_collective(self, collective: Collective) -> None:
        targets = collective.written()
        if targets and not is_engines(collective.caller()):
            self._functions.note_unfinished(targets)
            if self._writes.graph_waits():
                self._writes.announce_kernel(launched(COLLECTIVE), targets)

    def _wrap_run(self, replacements: Replacements, kind: Any) -> None:
        original = kind.run

        @functools.wraps(original)
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_traced() and replacements.live and not kwargs.get("warmup") and self._writes.graph_waits():
                with our_code():
                    self._writes.announce_kernel(launched(TRITON), _stored_to(kernel, args, kwargs))
            return original(kernel, *args, **kwargs)

        replacements.replace(kind, "run", run)


def _stored_to(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    given = {**dict(zip(kernel.arg_names, args)), **kwargs}
    targets = {}
    for argument, flags in stores_of(kernel.fn):
        if isinstance(given.get(argument), Tensor) and not any(_rules_out(given, *flag) for flag in flags):
            targets[argument] = given[argument]
    return list(targets.values())


def _rules_out(given: dict[str, Any], flag: str, needed: bool) -> bool:
    """Kernels are often handed some other tensor in place of an output that a flag switches off."""
    value = given.get(flag, needed)
    return (value is None or isinstance(value, int)) and bool(value) != needed
