"""This module searches the program's variables and what they lead to, with the walker of _python/heap.py.

names.py uses it to name a module or an optimizer, and controller.py to learn which variable keeps an old graph alive.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from contextlib import suppress
from itertools import chain, islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import Named, attributes_of, hides_its_variables, is_exactly, locals_of, reachable
from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, children_of, own_state
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, base_of, version_of
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.source.cells import is_ipythons
from gradsafe_plugins.source.loops import loops_around_assignment
from gradsafe_plugins.source.places import user_frames

_OPTIMIZER_WRAPPERS = {"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer", "OptimWrapper"}
_LARGEST_CONTAINER = 256
_LONGEST_KEY = 60  # a cache's key may be a whole document, and would be repeated in the name of each item below it
_DEPTH = 4  # reaches `trainer.agents[0].actor.opt` and `self.cache.layers[0].keys`
_MAX_FOR_A_NAME = 20_000  # how many objects are searched from one group of variables
_MAX_FOR_GRAPHS = 40_000  # how many objects are searched from the variables, and as many again from the modules
_MAX_FOR_A_MODULE = 2048  # a module may refer to its trainer, and so to everything


def program_variables(ended: Sequence[FrameType] = ()) -> Iterator[Named]:
    """Yield the variables, and their items and attributes. `ended` adds frames that an exception has unwound."""
    found = reachable(_frame_variables(ended), _members)
    return ((_without_self(name), _unwrapped(value)) for name, value in found if name != "self")


def name_of(wanted: object, ended: Sequence[FrameType] = ()) -> str | None:
    """Return the shortest expression for an object."""
    return next((name for name, value in program_variables(ended) if value is wanted), None)


def lasting_names(wanted: set[int], ended: Sequence[FrameType] = ()) -> dict[int, str]:
    """Name the objects with these ids by names that do not change in a loop: `agents[1].opt`, not `agent.opt`."""
    found: dict[int, str] = {}
    for variables in _steadiest_first(ended):
        for name, value in islice(reachable(variables, _public_members, _DEPTH, set()), _MAX_FOR_A_NAME):
            if name != "self" and (key := id(_unwrapped(value))) in wanted:
                found.setdefault(key, _without_self(name))
                if len(found) == len(wanted):
                    return found
    return found


def variables_with_graphs() -> Iterator[Named]:
    """Yield the name and the `grad_fn` of each tensor that the program keeps."""
    if any(map(hides_its_variables, user_frames())):
        return  # the variable at fault may be hidden, and another one with the same tensor would be named
    variables = list(islice(reachable(_frame_variables(), _members_outside_modules, _DEPTH, set()), _MAX_FOR_GRAPHS))
    # The state of modules comes first: it outlasts an iteration, and a local variable may not.
    for name, tensor in chain(islice(_state_of_modules(variables), _MAX_FOR_GRAPHS), variables):
        if is_exactly(tensor, *PLAIN_TYPES):
            # Reading `grad_fn` of a view whose base was written makes a new node, which would reorder the backward.
            base = base_of(tensor)
            with suppress(RuntimeError):  # an inference tensor has no version
                node = (tensor if base is None or not version_of(tensor) else base).grad_fn
                if node is not None:
                    yield name, node


def _state_of_modules(variables: list[Named]) -> Iterator[Named]:
    """Yield what the modules among the variables keep, and what all modules inside them keep, however deep."""
    entered_modules: set[int] = set()
    entered_state: set[int] = set()

    def members(path: str, module: Any) -> Iterator[Named]:
        if _is_module(module):
            yield from _children(path, module)
            state = [(f"{path}.{key}", it) for key, it in own_state(module).items() if key not in TORCHS_ATTRIBUTES]
            yield from islice(reachable(state, _members_outside_modules, _DEPTH, entered_state), _MAX_FOR_A_MODULE)

    roots = [(name, value) for name, value in variables if _is_module(value)]
    for root in sorted(roots, key=lambda named: named[0].startswith("self")):
        yield from (it for it in reachable([root], members, sys.maxsize, entered_modules) if not _is_module(it[1]))


def _frame_variables(ended: Sequence[FrameType] = ()) -> Iterable[Named]:
    level: list[Named] = []
    for frame in (*ended, *user_frames()):
        # The outer name says more: a helper calls every optimizer `opt`.
        level = [*locals_of(frame).items(), *level, *list(frame.f_globals.items())]
    level += list(vars(sys.modules.get("__main__", sys)).items())
    return {(name, id(value)): (name, value) for name, value in level if not is_ipythons(name, value)}.values()


def _steadiest_first(ended: Sequence[FrameType]) -> Iterator[list[Named]]:
    """Group the project's variables. Those of an inner function or an inner loop change most often, and come last."""
    for frame in reversed((*ended, *user_frames())):
        code = frame.f_code
        if not is_installed(code.co_filename):
            packs = inspect.getargs(code)[1:]  # the names of `*args` and `**kwargs`, which say nothing about a value
            groups: dict[int, list[Named]] = {}
            for name, value in locals_of(frame).items():
                if name not in packs and not is_ipythons(name, value):
                    groups.setdefault(loops_around_assignment(code, name), []).append((name, value))
            yield from (groups[depth] for depth in sorted(groups))


def _members(name: str, value: Any) -> Iterator[Named]:
    """Yield the items or attributes of an object, each with its expression."""
    kind = type(value)
    if is_exactly(value, list, tuple, deque):
        if len(value) <= _LARGEST_CONTAINER:
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(list(value)))
    elif issubclass(kind, tuple) and type(fields := inspect.getattr_static(kind, "_fields", None)) is tuple:
        yield from ((f"{name}.{field}", item) for field, item in zip(fields, tuple.__iter__(value)))
    elif issubclass(kind, dict):
        if dict.__len__(value) <= _LARGEST_CONTAINER:
            yield from ((f"{name}[{key!r}]", item) for key, item in _items_by_text(value))
    elif not issubclass(kind, (type, ModuleType, FunctionType, Tensor)) and kind.__dictoffset__:
        yield from ((f"{name}.{key}", item) for key, item in _items_by_text(attributes_of(value)))


def _members_outside_modules(name: str, value: Any) -> Iterable[Named]:
    return () if _is_module(value) else _members(name, value)


def _public_members(name: str, value: Any) -> list[Named]:
    if issubclass(type(value), Optimizer):
        return []
    found = list(_members(name, value))
    if _is_module(value) and attributes_of(value):
        found += _children(name, value)
    elif issubclass(type(value), dict) and dict.__len__(value) <= _LARGEST_CONTAINER:
        found += [(f"{name}[{key}]", item) for key, item in list(dict.items(value)) if type(key) is int]
    return [member for member in found if "._" not in member[0]]


def _children(name: str, module: nn.Module) -> list[Named]:
    children = list(children_of(module).items())
    return [(f"{name}[{key}]" if key.isdigit() else f"{name}.{key}", child) for key, child in children]


def _items_by_text(items: dict[Any, Any]) -> Iterator[Named]:
    """Yield the items whose key is a string, with that key cut short. This runs no method of a subclass."""
    for key, item in list(dict.items(items)):
        if issubclass(type(key), str):
            text = str.__getitem__(key, slice(_LONGEST_KEY + 1))
            yield text if len(text) <= _LONGEST_KEY else f"{text[:-1]}...", item


def _is_module(value: object) -> bool:
    return issubclass(type(value), nn.Module)  # `isinstance` would run a proxy's `__class__`


def _without_self(name: str) -> str:
    return name[len("self.") :] if name.startswith("self.") else name


def _unwrapped(value: Any) -> Any:
    """Return the optimizer inside a framework's wrapper, since the program's name for the wrapper is its name too."""
    if _OPTIMIZER_WRAPPERS.isdisjoint(base.__name__ for base in type(value).__mro__):
        return value
    inner = vars(value).get("_optimizer", vars(value).get("optimizer"))
    return value if inner is None else _unwrapped(inner)
