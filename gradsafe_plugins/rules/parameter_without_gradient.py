"""The rule `parameter-without-gradient` finds an optimized parameter that gets no gradient although its module runs."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import CodeType
from typing import Iterator, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node, function_of, is_from_torch
from gradsafe_plugins._torch.modules import children_of, own_parameters, parameters_in
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.graph import leaf_of, nodes_in, roots_of, walk
from gradsafe_plugins.loop.wiring import sounds_fixed
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.rules.rule import Backward, Faults, Rule, RunState, Step
from gradsafe_plugins.rules.untrained_parameters import MAX_SEARCHES, Case, still_untrained
from gradsafe_plugins.source import statements
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place, first_line_of, line_of, module_of

_SEARCH_AT = (2, 16)  # the cause is searched for at each optimizer's 2nd and 16th fully checked step
_FACT = "runs and is optimized, but never gets gradient"
_IF_FIXED = ". If it is meant to stay fixed, leave it out of {stepped}"
# Each of these is a cause and its advice.
_UNUSED = ": its result does not reach the loss", "look for a result that is overwritten, or a missing loss term"
_CUT = ": this line cuts the graph", "keep the value a tensor with a `grad_fn`, all the way to the loss"
_RETURNS_NONE = (
    ": `{}.backward` returns None for it, or for what is computed from it",
    "return a gradient for each input for which `ctx.needs_input_grad` is true",
)
_CHECKPOINT = (
    ": it is inside a reentrant checkpoint with no input that requires grad",
    "pass `use_reentrant=False` to the checkpoint, or call `requires_grad_()` on its input",
)


@dataclass
class _Waiting:
    """This holds the ids of an optimizer's parameters that have had no gradient at any fully checked step."""

    parameters: set[int]
    steps: int = 0


class _Evidence(NamedTuple):
    """This shows that a module has run, and why these parameters get no gradient from it."""

    parameters: list[int]
    place: Place
    texts: tuple[str, str]


class ParameterWithoutGradient(Rule):
    """This rule has no module hooks. It knows that a module ran if it saved a tensor, or a checkpoint held it."""

    def setup(self) -> None:
        self._waiting: WeakKeyDictionary[OptimizerInfo, _Waiting] = WeakKeyDictionary()
        self._had_gradient: set[int] = set()  # the ids of the parameters that had gradient at some optimizer's step
        self._has_trained = False
        self._got_none: dict[int, _Evidence] = {}  # by the id of a parameter for which a Function returned None
        self._searches = 0
        self._cases: list[Case] = []

    def after_backward(self, backward: Backward, now: RunState) -> None:
        if now.checks_fully and backward.accumulates:
            self._has_trained |= bool(backward.receivers)
            due = [item.parameters for item in list(self._waiting.values()) if item.steps + 1 in _SEARCH_AT]
            if any(due) and not backward.has_inputs:
                self._note_functions(backward, set().union(*due))

    def _note_functions(self, backward: Backward, waiting: set[int]) -> None:
        """Note the custom Function nearest to each of these parameters, since a None from any other becomes zeros."""
        seen: set[Node] = set()
        for node in walk(roots_of(backward.outputs)):
            if isinstance(node, FUNCTION_NODE):
                leaves = (leaf for leaf in map(leaf_of, nodes_in([node], seen)) if leaf is not None)
                keys = [id(leaf) for leaf in leaves if id(leaf) in waiting and leaf.grad is None]
                if keys and not is_from_torch(function := function_of(node)):
                    applied = self.loop.origins.read_at(node)
                    place = applied.place if applied else first_line_of(function.backward)
                    texts = _RETURNS_NONE[0].format(function.__name__), _RETURNS_NONE[1]
                    self._got_none.update(dict.fromkeys(keys, _Evidence(keys, place, texts)))

    def before_step(self, step: Step, now: RunState) -> None:
        optimizer = step.optimizer
        if not now.checks_fully or not self._has_trained or optimizer.sharding is not None:
            return
        waiting = self._waiting.get(optimizer)
        if waiting is None or (waiting.parameters and waiting.steps < _SEARCH_AT[-1]):
            without = (item for item in optimizer.gradients if not item.discarded and item.parameter.grad is None)
            keys = {id(item.parameter) for item in without if item.parameter.requires_grad}
            waiting = self._waiting.setdefault(optimizer, _Waiting(keys))
            self._had_gradient.update(id(item.parameter) for item in optimizer.gradients if item.contributions)
            waiting.parameters &= keys - self._had_gradient
            waiting.steps += 1
            if waiting.parameters and waiting.steps in _SEARCH_AT and self._searches < MAX_SEARCHES:
                self._search(step, waiting.parameters)

    def at_exit(self, now: RunState) -> Faults:
        return still_untrained(self, self._cases, _FACT, _IF_FIXED, "runs but has had no gradient so far")

    def _search(self, step: Step, waiting: set[int]) -> None:
        """Add a case for each line that explains some of these parameters, and take those out of `waiting`."""
        places = [place for _, place in self.loop.origins.operations()]
        evidence = [self._got_none[key] for key in sorted(waiting & self._got_none.keys())]
        evidence += [*self._in_checkpoints(waiting), *_in_modules_that_saved(places, waiting)]
        codes = (code for frames, _ in places for code, _ in frames)
        forwards = {code for code in codes if code.co_name == "forward" and statements.may_cut(code)}
        if not evidence and not forwards:
            return
        self._searches += 1
        tree = ModuleTree()
        by_line: dict[object, _Evidence] = {}
        for parameters, place, texts in [*_read_as_numbers(forwards, waiting, tree), *evidence]:
            known = by_line.setdefault((line_of(place), texts), _Evidence([], place, texts))
            known.parameters.extend(key for key in parameters if key in waiting)
            waiting.difference_update(parameters)
        for parameters, place, texts in by_line.values():
            keys = [key for key in parameters if key in tree.owners and not _seems_fixed(tree.owners[key][0], tree)]
            case = Case(step.optimizer, place, *texts, step.iteration)
            self._cases.append(case.follow(self.loop.wiring, tree, keys, awaits_gradient=True))

    def _in_checkpoints(self, waiting: set[int]) -> Iterator[_Evidence]:
        for held, place, names in self.loop.wiring.checkpointed():
            # A function may hold the whole model, and run only the parts that it names.
            parts = [held, *(child for name, child in children_of(held).items() if name in names and child is not None)]
            for keys in map(_trainable, parts):
                if keys and waiting.issuperset(keys):
                    yield _Evidence(keys, place, _CHECKPOINT)


def _in_modules_that_saved(places: list[Place], waiting: set[int]) -> Iterator[_Evidence]:
    modules = ((module_of(place), place) for place in places if place[0])
    for module, place in {id(module): (module, place) for module, place in modules if module is not None}.values():
        own = [id(parameter) for parameter in own_parameters(module) if id(parameter) in waiting]
        if own and waiting.issuperset(_trainable(module)):
            cut = statements.cut_after(place)
            # A library's model may well compute more than its caller uses, as BERT does with its pooler.
            if not is_installed((cut or place)[0][0][0].co_filename):
                yield _Evidence(own, cut or place, _CUT if cut else _UNUSED)


def _read_as_numbers(forwards: set[CodeType], waiting: set[int], tree: ModuleTree) -> Iterator[_Evidence]:
    """Yield the parameters that these forwards read only as numbers, as in `x / self.temperature.item()`."""
    for key in sorted(waiting & tree.owners.keys()):
        module, name = tree.owners[key]
        code = getattr(inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None)
        if code in forwards and (cut := statements.cut_of(code, f"self.{name}")):
            yield _Evidence([key], cut, _CUT)


def _trainable(module: nn.Module) -> list[int]:
    return [id(parameter) for parameter in parameters_in(module) if parameter.requires_grad]


def _seems_fixed(module: nn.Module, tree: ModuleTree) -> bool:
    return not module.training or sounds_fixed(*(link.attribute for link in tree.links_above(module)))
