"""An optimized parameter's module runs, yet the parameter never gets gradient and never changes."""

from __future__ import annotations

import inspect
import weakref
from dataclasses import dataclass
from types import CodeType
from typing import Iterator, NamedTuple

from torch import nn

from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node, function_of, is_torchs
from gradsafe_plugins._torch.modules import children_of, own_parameters, parameters_in
from gradsafe_plugins.loop.graph import leaf_of, nodes_in, roots_of, walk
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.wiring import sounds_fixed
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step
from gradsafe_plugins.rules.wiring_notes import MAX_SEARCHES, Case, grouped, verdicts
from gradsafe_plugins.source import statements
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place, first_line_of, line_of, module_of

_LOOKS = (2, 16)  # at which of an optimizer's watched steps
_IF_FIXED = ". If it is meant to stay fixed, leave it out of {stepped}"
# The cause, and what to do.
_UNUSED = (
    ": its result does not reach the loss",
    "look for a result that is overwritten, or a loss term that is left out",
)
_CUT = (
    ": this line cuts the graph",
    "keep the value a tensor that is computed from the parameter, all the way to the loss",
)
_WITHHELD = (
    ": `{}.backward` returns None for it, or for what is computed from it",
    "return a gradient for each input for which `ctx.needs_input_grad` is true",
)
_CHECKPOINT = (
    ": it is behind a reentrant checkpoint with no input that needs gradient",
    "pass `use_reentrant=False` to the checkpoint, or call `requires_grad_()` on its input",
)


@dataclass
class _Unfed:
    """The ids of an optimizer's parameters that have had no gradient at any watched step."""

    parameters: set[int]
    steps: int = 0


class _Sign(NamedTuple):
    """That a module runs, and why these parameters get nothing from it."""

    parameters: list[int]
    place: Place
    cause: tuple[str, str]


class ParameterWithoutGradient(Rule):
    """Modules are not hooked. One is known to run if it saves a tensor, or if a checkpoint without a graph holds it."""

    def setup(self) -> None:
        self._unfed: weakref.WeakKeyDictionary[OptimizerInfo, _Unfed] = weakref.WeakKeyDictionary()
        self._fed: set[int] = set()  # ids of the parameters that had gradient at some optimizer's step
        self._has_trained = False
        self._withheld: dict[int, _Sign] = {}  # by the id of a parameter
        self._searches = 0
        self._cases: list[Case] = []

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        """Just before a look, find the unfed parameters that this backward reached through a Function."""
        if now.checks_fully and backward.accumulates:
            self._has_trained |= bool(backward.receivers)
            due = [item.parameters for item in list(self._unfed.values()) if item.steps + 1 in _LOOKS]
            if any(due) and not backward.has_inputs:
                self._note_withheld(backward, set().union(*due))
        return ()

    def _note_withheld(self, backward: Backward, unfed: set[int]) -> None:
        """A Function gets zeros in place of None, so the last one before a parameter is to blame."""
        seen: set[Node] = set()
        for node in walk(roots_of(backward.outputs)):
            if isinstance(node, FUNCTION_NODE):
                leaves = (leaf for leaf in map(leaf_of, nodes_in([node], seen)) if leaf is not None)
                keys = [id(leaf) for leaf in leaves if id(leaf) in unfed and leaf.grad is None]
                function = function_of(node)
                if keys and not is_torchs(function):
                    applied = self.loop.origins.read_at(node)
                    place = applied.place if applied else first_line_of(function.backward)
                    cause = _WITHHELD[0].format(function.__name__), _WITHHELD[1]
                    self._withheld.update(dict.fromkeys(keys, _Sign(keys, place, cause)))

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        if not now.checks_fully or not self._has_trained or optimizer.sharding is not None:
            return ()
        unfed = self._unfed.get(optimizer)
        if unfed is None or (unfed.parameters and unfed.steps < _LOOKS[-1]):
            without = (item for item in optimizer.gradients if not item.discarded and item.parameter.grad is None)
            keys = {id(item.parameter) for item in without if item.parameter.requires_grad}
            unfed = self._unfed.setdefault(optimizer, _Unfed(keys))
            self._fed.update(id(item.parameter) for item in optimizer.gradients if item.contributions)
            unfed.parameters &= keys - self._fed
            unfed.steps += 1
            if unfed.parameters and unfed.steps in _LOOKS and self._searches < MAX_SEARCHES:
                self._look_up(step, unfed.parameters)
        return ()

    def at_exit(self, now: RunState) -> Faults:
        for standing in verdicts(self.loop.wiring, self._cases):
            first = standing[0][0]
            facts = [f"{words} runs and is optimized, but never gets gradient{case.cause}" for case, words in standing]
            yield Fault(
                self,
                first.place,
                "\n".join(facts),
                first.advice + _IF_FIXED,
                {"stepped": first.optimizer},
                iteration=first.iteration,
                hint=f"{standing[0][1]} runs but has had no gradient so far",
            )

    def _look_up(self, step: Step, unfed: set[int]) -> None:
        optimizer = step.optimizer
        places = [place for _, place in self.loop.origins.operations()]
        withheld = [self._withheld[key] for key in sorted(unfed & self._withheld.keys())]
        signs = [*withheld, *self._behind_checkpoints(unfed), *_that_saved(places, unfed)]
        cutting = {
            code for frames, _ in places for code, _ in frames if code.co_name == "forward" and statements.may_cut(code)
        }
        if not signs and not cutting:
            return
        self._searches += 1
        tree = ModuleTree()
        by_line: dict[object, _Sign] = {}
        for sign in [*_read_as_values(cutting, unfed, tree), *signs]:
            known = by_line.setdefault((line_of(sign.place), sign.cause), _Sign([], sign.place, sign.cause))
            known.parameters.extend(key for key in sign.parameters if key in unfed)
            unfed.difference_update(sign.parameters)
        for parameters, place, cause in by_line.values():
            keys = [key for key in parameters if key in tree.owners and not _seems_fixed(tree.owners[key][0], tree)]
            found = grouped(self.loop.wiring, tree, keys, optimizer, awaits_gradient=True)
            self._cases.append(Case(optimizer, place, *cause, found, step.iteration))

    def _behind_checkpoints(self, unfed: set[int]) -> Iterator[_Sign]:
        for held, place, names in self.loop.wiring.checkpointed():
            # A function may hold the whole model, and run only the parts that it names.
            parts = [held, *(child for name, child in children_of(held).items() if name in names and child is not None)]
            yield from (
                _Sign(keys, place, _CHECKPOINT) for keys in map(_trainable, parts) if keys and unfed.issuperset(keys)
            )


def _that_saved(places: list[Place], unfed: set[int]) -> Iterator[_Sign]:
    modules = ((module_of(place), place) for place in places if place[0])
    for module, place in {id(module): (module, place) for module, place in modules if module is not None}.values():
        own = [id(parameter) for parameter in own_parameters(module) if id(parameter) in unfed]
        if own and unfed.issuperset(_trainable(module)):
            cut = statements.cut_after(place)
            # A library's model may well compute more than its caller uses, as BERT does with its pooler.
            if not is_installed((cut or place)[0][0][0].co_filename):
                yield _Sign(own, cut or place, _CUT if cut else _UNUSED)


def _read_as_values(forwards: set[CodeType], unfed: set[int], tree: ModuleTree) -> Iterator[_Sign]:
    """As in `x / self.temperature.item()`, by one of these functions, which have run."""
    for key in sorted(unfed & tree.owners.keys()):
        module, name = tree.owners[key]
        code = getattr(inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None)
        if code in forwards and (cut := statements.cut_of(code, f"self.{name}")):
            yield _Sign([key], cut, _CUT)


def _trainable(module: nn.Module) -> list[int]:
    return [id(parameter) for parameter in parameters_in(module) if parameter.requires_grad]


def _seems_fixed(module: nn.Module, tree: ModuleTree) -> bool:
    return not module.training or sounds_fixed(*(link.attribute for link in tree.links_above(module)))
