"""This module works out which `nn.Module` holds which, so that a rule can name the part of a model that is at fault.

It searches the whole heap, so rules build a tree only once they suspect something.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from typing import Any, Callable, Collection, Iterable, Iterator, NamedTuple

from torch import nn

from gradsafe_plugins._python.heap import instances_of, is_exactly
from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, children_of, own_parameters, parameters_by_name

_LONGEST_CONTAINER = 1024
_DICTS = (dict, OrderedDict, defaultdict)


class Link(NamedTuple):
    """A link says which attribute of which parent holds a module."""

    parent: nn.Module
    attribute: str
    container: str = ""  # the type of a plain list or dict, which hides the module from `parameters()`


class ModuleTree:
    """This is the tree of all live modules. It knows modules and parameters by their ids."""

    def __init__(self) -> None:
        self.owners: dict[int, tuple[nn.Module, str]] = {}  # each parameter's module, and its name in that module
        self._links: dict[int, Link] = {}
        self._below: dict[int, list[nn.Module]] = {}
        self._trainable: dict[int, set[int]] = {}
        modules = instances_of(nn.Module)
        for module in modules:
            for name, child in list(children_of(module).items()):
                self._link(child, Link(module, name))
        for module in modules:
            for name, value in list(vars(module).items()):
                for item in () if name in TORCHS_ATTRIBUTES else _contents(value):
                    self._link(item, Link(module, name, type(value).__name__))
            self.owners.update({id(item): (module, name) for name, item in _hidden_parameters(module)})
        for module in sorted(modules, key=lambda item: id(item) in self._links):  # submodules come last, and so win
            self.owners.update({id(item): (module, name) for name, item in list(parameters_by_name(module).items())})

    def _link(self, child: Any, link: Link) -> None:
        if not issubclass(type(child), nn.Module) or id(child) in self._links:
            return
        if all(child is not above.parent for above in (link, *self.links_above(link.parent))):
            self._links[id(child)] = link
            self._below.setdefault(id(link.parent), []).append(child)

    def links_above(self, module: nn.Module) -> list[Link]:
        """Return the links from this module up to its root, the nearest first."""
        links = []
        while link := self._links.get(id(module)):
            links.append(link)
            module = link.parent
        return links

    def container_of(self, parameter: int) -> str:
        """Return the type of the list or dict that hides a parameter or its module from `parameters()`, if any."""
        module, name = self.owners[parameter]
        own = type(vars(module)[name.partition("[")[0]]).__name__ if name not in parameters_by_name(module) else ""
        return own or next((link.container for link in self.links_above(module) if link.container), "")

    def trainable(self, module: nn.Module) -> set[int]:
        """Return the ids of the parameters that require grad, in this module and below it."""
        if id(module) not in self._trainable:
            hidden = (parameter for _, parameter in _hidden_parameters(module))
            own = {id(parameter) for parameter in (*own_parameters(module), *hidden) if parameter.requires_grad}
            self._trainable[id(module)] = own.union(*map(self.trainable, self._below.get(id(module), ())))
        return self._trainable[id(module)]

    def groups(
        self, parameters: Collection[int], name_of: Callable[[nn.Module], str]
    ) -> dict[str, list[tuple[nn.Module, str]]]:
        """Group parameters by the largest module that holds only such parameters. Each is listed as (module, name)."""
        everything, wanted = set(parameters), set(parameters)
        found: dict[str, list[tuple[nn.Module, str]]] = {}
        for key in parameters:
            if key in wanted:
                module, name = self.owners[key]
                above = [module, *(link.parent for link in self.links_above(module))]
                whole = list(itertools.takewhile(lambda item: self.trainable(item) <= everything, above))
                members = self.trainable(whole[-1]) if whole else {key}
                label = self._name(whole[-1] if whole else module, name_of)
                if not whole:
                    label += "." + name.partition("[")[0]
                found.setdefault(label, []).extend(self.owners[member] for member in members & wanted)
                wanted -= members
        return found

    def _name(self, module: nn.Module, name_of: Callable[[nn.Module], str]) -> str:
        hidden = next((link for link in self.links_above(module)[::-1] if link.container), None)
        return name_of(module) if hidden is None else f"{name_of(hidden.parent)}.{hidden.attribute}"


def parameter_in(module: nn.Module, name: str) -> nn.Parameter | None:
    """Return the parameter that `ModuleTree.owners` knows by this name."""
    registered: nn.Parameter | None = parameters_by_name(module).get(name)
    return dict(_hidden_parameters(module)).get(name) if registered is None else registered


def _hidden_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, value in list(vars(module).items()):
        for position, item in enumerate(() if name in TORCHS_ATTRIBUTES else _contents(value)):
            if type(item) is nn.Parameter:
                yield f"{name}[{position}]", item


def _contents(value: Any, depth: int = 2) -> Iterable[Any]:
    if not is_exactly(value, list, tuple, *_DICTS) or len(value) > _LONGEST_CONTAINER or not depth:
        return ()
    items = list(value.values() if type(value) in _DICTS else value)
    return [*items, *(inner for item in items for inner in _contents(item, depth - 1))]
