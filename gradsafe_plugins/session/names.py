"""Names for modules and optimizers that the user recognises. Looked up only for a finding."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import traceback
import weakref
from collections import deque
from types import FrameType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import Named, attributes_of, instances_of, is_exactly, locals_of, reachable
from gradsafe_plugins._torch.dynamo import is_compilers_own
from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.modules import children_of, wrapped_module
from gradsafe_plugins._torch.optimizers import is_set_up
from gradsafe_plugins._torch.sharding import own_path
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.report.model import Site
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.source.cells import is_ipythons
from gradsafe_plugins.source.columns import columns_of
from gradsafe_plugins.source.loops import loops_around_assignment
from gradsafe_plugins.source.places import (
    Place,
    frames_of,
    instruction_of,
    is_user_frame,
    line_of,
    module_of,
    user_frames,
)

_OPTIMIZER_WRAPPERS = {"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer", "OptimWrapper"}
_LARGEST_CONTAINER = 256
_LONGEST_KEY = 60  # a cache's may be a whole document, and is part of the name of all that lies below it
_MAX_SEARCHES = 8  # for optimizers that no finding has asked about
_OWN_NAME_DEPTH = 4  # reaches `trainer.agents[0].actor.opt`
_MAX_OBJECTS = 20_000  # that are reached from one group of variables


class Names:
    """Those that were given, or else found among the program's variables."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[OptimizerInfo, str] = weakref.WeakKeyDictionary()
        self._glimpsed: weakref.WeakKeyDictionary[OptimizerInfo, str] = weakref.WeakKeyDictionary()
        self._fallbacks: weakref.WeakKeyDictionary[OptimizerInfo, str] = weakref.WeakKeyDictionary()
        self._ended: list[FrameType] = []
        self._searches = 0
        self._optimizers_searched = -1
        self._given: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._parents: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._indexed: dict[int, weakref.ref[nn.Module]] = {}

    @contextlib.contextmanager
    def among_frames_of(self, error: BaseException) -> Iterator[None]:
        """The functions that it has ended are off the stack, but their variables are still there."""
        self._ended = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_user_frame(frame)][::-1]
        try:
            yield
        finally:
            self._ended = []

    def begin(self) -> None:
        self._searches, self._optimizers_searched = 0, -1

    def look_for_optimizers(self, gradients: Gradients) -> None:
        """Meet those that are older than the checker. At exit, the frames that know their names are gone."""
        if self._optimizers_searched == gradients.count or self._searches >= _MAX_SEARCHES:
            return
        self._searches += 1
        for name, value in program_variables():
            if issubclass(type(value), Optimizer) and is_set_up(value) and name != "self":
                self._glimpsed.setdefault(gradients.info(value), _without_self(name))
        known = dict(gradients.optimizers)
        if len({line_of(info.created) for info in known.values()}) < len(known):  # a loop may go over such a team
            self._glimpsed.update({known[key]: name for key, name in _own_names(set(known)).items()})
        self._optimizers_searched = gradients.count

    def name_optimizer(self, info: OptimizerInfo, name: str, is_fallback: bool = False) -> None:
        """A fallback serves only if the program has no name of its own."""
        (self._fallbacks if is_fallback else self._optimizers)[info] = name

    def name_module(self, module: nn.Module, name: str) -> None:
        self._given[id(module)] = weakref.ref(module), name

    def site(self, place: Place | None, operation: str | None = None, tensor: str | None = None) -> Site | None:
        if not place or not place[0]:
            return None
        stack = frames_of(place)
        site = Site(**vars(stack[-1]), stack=stack, operation=operation, tensor=tensor)
        module = module_of(place)
        if module is not None:
            site.module = self.module(module)
            site.module_class = f"{type(module).__module__}.{type(module).__qualname__}"
        return site

    def culprit(self, place: Place | None, operation: str | None) -> Site | None:
        """As `site`, with the columns of the expression that was running."""
        site = self.site(place, operation)
        # A write through NumPy is found by tracing, which sees only whole lines.
        if site and place and operation != EXPOSURE and (offset := instruction_of(place)) is not None:
            site.column, site.end_column = columns_of(place[0][0][0], place[0][0][1] or 0, offset)
        return site

    def optimizer(self, info: OptimizerInfo) -> str:
        if info not in self._optimizers:
            steppers = (info.engine and info.engine(), info.optimizer())
            names = (
                _own_names({id(stepper)}, self._ended).get(id(stepper)) or _variable_holding(stepper)
                for stepper in steppers
                if stepper is not None
            )
            found = next(filter(None, names), None) or self._glimpsed.get(info)
            if info in self._fallbacks and (found is None or "._" in found):  # deep inside the framework
                found = self._fallbacks[info]
            is_taken = any(name == found and other.optimizer() for other, name in list(self._optimizers.items()))
            self._optimizers[info] = found if found and not is_taken else f"{found or info.kind} #{info.number}"
        return self._optimizers[info]

    def module(self, module: nn.Module) -> str:
        indexed = self._indexed.get(id(module))
        if indexed is None or indexed() is not module:
            self._index_modules()
        parts: list[str] = []
        seen = set()
        while id(module) not in seen:
            seen.add(id(module))
            named, name = self._given.get(id(module), (None, ""))
            if named is not None and named() is module:
                return ".".join([name, *parts])
            reference, attribute = self._parents.get(id(module), (None, ""))
            parent = None if reference is None else reference()
            if parent is None:
                break
            parts[:0] = filter(None, [own_path(attribute)])
            module = parent
        # A model's nearest name reads best, unless it is one of many.
        own = _own_names({id(module)}, self._ended).get(id(module), "")
        root = own if "[" in own else _variable_holding(module, self._ended)
        if not root and parts[:1] == ["module"] and (inner := wrapped_module(module)) is not module:  # by a framework
            return ".".join([_variable_holding(inner, self._ended) or type(inner).__name__, *parts[1:]])
        return ".".join([root or type(module).__name__, *parts])

    def _index_modules(self) -> None:
        modules = instances_of(nn.Module)
        self._indexed = {id(module): weakref.ref(module) for module in modules}
        self._parents = {
            id(child): (weakref.ref(parent), name)
            for parent in sorted(modules, key=is_compilers_own, reverse=True)  # the program's own parent prevails
            for name, child in list(children_of(parent).items())
        }


def _variable_holding(wanted: object, ended: Sequence[FrameType] = ()) -> str | None:
    return next(
        (_without_self(name) for name, value in program_variables(ended) if value is wanted and name != "self"), None
    )


def _own_names(wanted: set[int], ended: Sequence[FrameType] = ()) -> dict[int, str]:
    """Find, for the objects with these ids, names that do not pass on to another: `team[1].opt`, not `member.opt`."""
    found: dict[int, str] = {}
    entered: set[int] = set()

    def members(name: str, value: Any) -> Iterator[Named]:
        if id(value) not in entered and not issubclass(type(value), Optimizer):
            entered.add(id(value))
            yield from (member for member in _public_members(name, value) if "._" not in member[0])

    for variables in _steadiest_first(ended):
        entered.clear()
        for name, value in itertools.islice(reachable(variables, members, _OWN_NAME_DEPTH), _MAX_OBJECTS):
            if name != "self" and (key := id(_unwrapped(value))) in wanted:
                found.setdefault(key, _without_self(name))
                if len(found) == len(wanted):
                    return found
    return found


def _steadiest_first(ended: Sequence[FrameType]) -> Iterator[list[Named]]:
    """Group the project's variables. Those of an inner function or an inner loop change most often, and come last."""
    for frame in reversed((*ended, *user_frames())):
        code = frame.f_code
        if not is_installed(code.co_filename):
            packs = inspect.getargs(code)[1:]  # a decorator's `*args` says nothing
            groups: dict[int, list[Named]] = {}
            for name, value in locals_of(frame).items():
                if name not in packs and not is_ipythons(name, value):
                    groups.setdefault(loops_around_assignment(code, name), []).append((name, value))
            yield from (groups[depth] for depth in sorted(groups))


def _public_members(name: str, value: Any) -> Iterator[Named]:
    yield from members_of(name, value)
    if issubclass(type(value), nn.Module) and attributes_of(value):
        children = list(children_of(value).items())
        yield from ((f"{name}[{key}]" if key.isdigit() else f"{name}.{key}", child) for key, child in children)
    elif issubclass(type(value), dict) and dict.__len__(value) <= _LARGEST_CONTAINER:
        yield from ((f"{name}[{key}]", item) for key, item in list(dict.items(value)) if type(key) is int)


def _without_self(name: str) -> str:
    return name[len("self.") :] if name.startswith("self.") else name


def program_variables(ended: Sequence[FrameType] = ()) -> Iterator[Named]:
    """With what they lead to."""
    return ((name, _unwrapped(value)) for name, value in reachable(frame_variables(ended), members_of))


def frame_variables(ended: Sequence[FrameType] = ()) -> Iterable[Named]:
    """Of these frames and the running user frames."""
    level: list[Named] = []
    for frame in (*ended, *user_frames()):
        # The outer name says more: a helper calls every optimizer `opt`.
        level = [*locals_of(frame).items(), *level, *list(frame.f_globals.items())]
    level += list(vars(sys.modules.get("__main__", sys)).items())
    return {(name, id(value)): (name, value) for name, value in level if not is_ipythons(name, value)}.values()


def _unwrapped(value: Any) -> Any:
    """A framework hands out its own wrapper, and the program's name for that is the optimizer's."""
    if _OPTIMIZER_WRAPPERS.isdisjoint(base.__name__ for base in type(value).__mro__):
        return value
    inner = vars(value).get("_optimizer", vars(value).get("optimizer"))
    return value if inner is None else _unwrapped(inner)


def members_of(name: str, value: Any) -> Iterator[Named]:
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


def _items_by_text(items: dict[Any, Any]) -> Iterator[Named]:
    """Those with a string for a key, which comes plain and short. Runs no method of a subclass."""
    for key, item in list(dict.items(items)):
        if issubclass(type(key), str):
            text = str.__getitem__(key, slice(_LONGEST_KEY + 1))
            yield text if len(text) <= _LONGEST_KEY else f"{text[:-1]}...", item
