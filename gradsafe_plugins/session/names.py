"""This module turns places, modules and optimizers into the sites and names that a finding shows."""

from __future__ import annotations

import contextlib
import traceback
from types import FrameType
from typing import Iterator
from weakref import WeakKeyDictionary, ref

from torch import nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import instances_of
from gradsafe_plugins._torch.dynamo import is_compilers_own
from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.modules import children_of, wrapped_module
from gradsafe_plugins._torch.optimizers import is_set_up
from gradsafe_plugins._torch.sharding import own_path
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.report.model import Site
from gradsafe_plugins.session.variables import lasting_names, name_of, program_variables
from gradsafe_plugins.source.columns import columns_of
from gradsafe_plugins.source.places import Place, frames_of, instruction_of, is_user_frame, line_of, module_of

_MAX_SEARCHES = 8  # how often to search for optimizers' names before any finding needs them


class Names:
    """This class names optimizers and modules: as the user named them, or else after the variables that hold them."""

    def __init__(self) -> None:
        self._optimizers: WeakKeyDictionary[OptimizerInfo, str] = WeakKeyDictionary()
        self._found_early: WeakKeyDictionary[OptimizerInfo, str] = WeakKeyDictionary()
        self._fallbacks: WeakKeyDictionary[OptimizerInfo, str] = WeakKeyDictionary()
        self._ended: list[FrameType] = []  # the frames of the exception that has ended the run
        self._searches = 0
        self._optimizers_searched = -1
        self._given: dict[int, tuple[ref[nn.Module], str]] = {}
        self._parents: dict[int, tuple[ref[nn.Module], str]] = {}  # each module's parent and its name there, by id
        self._indexed: dict[int, ref[nn.Module]] = {}

    @contextlib.contextmanager
    def among_frames_of(self, error: BaseException) -> Iterator[None]:
        """Also search the functions that an exception has ended, whose variables its traceback still holds."""
        self._ended = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_user_frame(frame)][::-1]
        try:
            yield
        finally:
            self._ended = []

    def begin(self) -> None:
        self._searches, self._optimizers_searched = 0, -1

    def look_for_optimizers(self, gradients: Gradients) -> None:
        """Find optimizers made before the checker started, and note names now, since the frames are gone at exit."""
        if self._optimizers_searched == gradients.count or self._searches >= _MAX_SEARCHES:
            return
        self._searches += 1
        for name, value in program_variables():
            if issubclass(type(value), Optimizer) and is_set_up(value):
                self._found_early.setdefault(gradients.info(value), name)
        known = dict(gradients.optimizers)
        if len({line_of(info.created) for info in known.values()}) < len(known):  # one line made several optimizers
            self._found_early.update({known[key]: name for key, name in lasting_names(set(known)).items()})
        self._optimizers_searched = gradients.count

    def name_optimizer(self, info: OptimizerInfo, name: str, is_fallback: bool = False) -> None:
        """Give an optimizer a name. A fallback serves only if the program has no name of its own for it."""
        (self._fallbacks if is_fallback else self._optimizers)[info] = name

    def name_module(self, module: nn.Module, name: str) -> None:
        self._given[id(module)] = ref(module), name

    def site(self, place: Place | None, operation: str | None = None, tensor: str | None = None) -> Site | None:
        """Return a place as the report shows it, or None if it has none of the user's frames."""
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
        """Return the site of the line at fault, with the columns of the expression that was running."""
        site = self.site(place, operation)
        # A write through NumPy is found by tracing, which sees only whole lines.
        if site and place and operation != EXPOSURE and (offset := instruction_of(place)) is not None:
            site.column, site.end_column = columns_of(place[0][0][0], place[0][0][1] or 0, offset)
        return site

    def optimizer(self, info: OptimizerInfo) -> str:
        """Return the name that findings give an optimizer. No two living optimizers get the same one."""
        if info not in self._optimizers:
            steppers = (info.engine and info.engine(), info.optimizer())
            names = (
                lasting_names({id(stepper)}, self._ended).get(id(stepper)) or name_of(stepper)
                for stepper in steppers
                if stepper is not None
            )
            found = next(filter(None, names), None) or self._found_early.get(info)
            if info in self._fallbacks and (found is None or "._" in found):  # a path into a framework's internals
                found = self._fallbacks[info]
            is_taken = any(name == found and other.optimizer() for other, name in list(self._optimizers.items()))
            self._optimizers[info] = found if found and not is_taken else f"{found or info.kind} #{info.number}"
        return self._optimizers[info]

    def module(self, module: nn.Module) -> str:
        """Return the path of a module from the variable that holds its model, such as "model.head.0"."""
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
        # The shortest name reads best, unless the model is an item of a list or a dict, like `agents[1]`.
        own = lasting_names({id(module)}, self._ended).get(id(module), "")
        root = own if "[" in own else name_of(module, self._ended)
        if not root and parts[:1] == ["module"] and (inner := wrapped_module(module)) is not module:  # DDP's wrapper
            return ".".join([name_of(inner, self._ended) or type(inner).__name__, *parts[1:]])
        return ".".join([root or type(module).__name__, *parts])

    def _index_modules(self) -> None:
        modules = instances_of(nn.Module)
        self._indexed = {id(module): ref(module) for module in modules}
        self._parents = {
            id(child): (ref(parent), name)
            for parent in sorted(modules, key=is_compilers_own, reverse=True)  # the program's own parents win
            for name, child in list(children_of(parent).items())
        }
