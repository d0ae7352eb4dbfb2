"""A parameter of a trained model gets gradient, is in no optimizer, and never changes."""

from __future__ import annotations

from collections import Counter

from torch import nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import instances_of
from gradsafe_plugins.loop.graph import leaves_in, roots_of
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.wiring import sounds_fixed, stamp_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step
from gradsafe_plugins.rules.wiring_notes import MAX_SEARCHES, Case, grouped, verdicts
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place

_LOOKS = (1, 16)  # which backwards of each call site have their graph walked
_MAX_SITES = 64
_IF_FIXED = ". If it is meant to stay fixed, `requires_grad_(False)` says so and saves computing its gradient"
# The cause, and what to do.
_UNKNOWN = "", "give it to {stepped}; later on, with `add_param_group`"
_MADE_LATER = ": it was made after {stepped}", "make {stepped} after the last change to the model"
_HIDDEN = (
    ": it is held in a plain {}, which `parameters()` does not enter",
    "use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`",
)


class ParameterNotOptimized(Rule):
    """Finds such leaves in a few graphs, and looks up their modules only if the next backward finds them unchanged."""

    def setup(self) -> None:
        self._backwards: Counter[object] = Counter()  # by call site
        self._noticed: dict[object, set[object]] = {}  # by call site: the stamps of the leaves in its last graph
        self._settled: set[int] = set()  # ids of the parameters that were optimized once, or have been looked up
        self._searches = 0
        self._cases: list[Case] = []

    def before_step(self, step: Step, now: RunState) -> Faults:
        if step.optimizer.last_step is None:
            self._settled.update(map(id, step.optimizer.parameters()))
        if self._cases and step.optimizer.has_assigned_gradient():
            # Gradient that is assigned by hand may be a suspect's, as a meta-model gets its clone's.
            self._cases = [case for case in self._cases if case.optimizer is step.optimizer]
        return ()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        site = backward.identity
        if now.checks_fully and backward.receivers and len(self._backwards) <= _MAX_SITES:
            self._backwards[site] += 1
            if self._noticed.get(site) or self._backwards[site] in _LOOKS:
                self.after_sampled_backward(backward)
        return ()

    def after_sampled_backward(self, backward: Backward) -> bool:
        if backward.accumulates and self._searches < MAX_SEARCHES and not self._is_sharded():
            strays, before = self._strays(backward), self._noticed.pop(backward.identity, None)
            if before:
                self._look_up([id(leaf) for leaf in strays if stamp_of(leaf) in before], backward)
            elif strays:
                self._noticed[backward.identity] = set(map(stamp_of, strays))
        return bool(self._noticed)

    def at_exit(self, now: RunState) -> Faults:
        for standing in verdicts(self.loop.wiring, self._cases):
            first = standing[0][0]
            facts = [
                f"{words} gets gradient, is in no optimizer and never changes{case.cause}" for case, words in standing
            ]
            yield Fault(
                self,
                first.place,
                "\n".join(facts),
                "; ".join(dict.fromkeys(case.advice for case, _ in standing)) + _IF_FIXED,
                {"stepped": first.optimizer},
                origin=first.origin,
                iteration=first.iteration,
                hint=f"{standing[0][1]} gets gradient but is in no optimizer so far",
            )

    def _is_sharded(self) -> bool:
        """The graph then holds other tensors than the optimizer does."""
        return self.loop.shards.is_in_use or any(info.sharding is not None for info in self.gradients.mine())

    def _strays(self, backward: Backward) -> list[nn.Parameter]:
        leaves = (leaf for leaf in leaves_in(roots_of(backward.outputs)) if type(leaf) is nn.Parameter)
        unowned = (leaf for leaf in leaves if self.gradients.of(leaf) is None and id(leaf) not in self._settled)
        return [leaf for leaf in unowned if isinstance(leaf, nn.Parameter) and leaf.grad is not None]

    def _look_up(self, strays: list[int], backward: Backward) -> None:
        if not strays:
            return
        self._searches += 1
        self._settled.update(strays)
        # An optimizer that is older than the checker, and has not stepped yet, is known only to the heap.
        groups = (group for item in instances_of(Optimizer) for group in vars(item).get("param_groups", ()))
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        tree = ModuleTree()
        held = {info: set(map(id, info.parameters())) for info in backward.receivers or self.gradients.mine()}
        by_cause: dict[tuple[OptimizerInfo, tuple[str, str]], list[int]] = {}
        origins: dict[object, Place | None] = {}
        for key in (key for key in reversed(strays) if key in tree.owners and key not in optimized):
            module = tree.owners[key][0]
            optimizer = _trainer_of(module, tree, held)
            if optimizer is not None:
                origin = self.loop.wiring.made_after(module, optimizer.number)
                kind = optimizer, _cause(tree.container_of(key), origin)
                by_cause.setdefault(kind, []).append(key)
                origins[kind] = origins.get(kind) or origin
        for (optimizer, cause), keys in by_cause.items():
            found = grouped(self.loop.wiring, tree, keys, optimizer, awaits_gradient=False)
            place = optimizer.created or backward.place
            self._cases.append(Case(optimizer, place, *cause, found, backward.iteration, origins[optimizer, cause]))


def _trainer_of(module: nn.Module, tree: ModuleTree, held: dict[OptimizerInfo, set[int]]) -> OptimizerInfo | None:
    """The optimizer of the nearest module around it that has one; None if it looks like a loss network or a teacher."""
    for link in [*tree.links_above(module), None] if module.training else ():
        trainable = tree.trainable(module)
        trainer = next((info for info, keys in held.items() if not keys.isdisjoint(trainable)), None)
        if trainer is not None or link is None or sounds_fixed(link.attribute, type(module).__name__):
            return trainer
        module = link.parent
    return None


def _cause(container: str, origin: Place | None) -> tuple[str, str]:
    if container:
        return _HIDDEN[0].format(container), _HIDDEN[1]
    return _UNKNOWN if origin is None else _MADE_LATER
