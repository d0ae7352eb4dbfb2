"""The rule `parameter-not-optimized` finds a parameter that gets gradient, is in no optimizer and never changes."""

from __future__ import annotations

from collections import Counter

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._python.heap import instances_of
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.graph import leaves_in, roots_of
from gradsafe_plugins.loop.wiring import sounds_fixed, stamp_of
from gradsafe_plugins.rules.rule import Backward, Faults, Rule, RunState, Step
from gradsafe_plugins.rules.untrained_parameters import MAX_SEARCHES, Case, still_untrained
from gradsafe_plugins.source.module_tree import ModuleTree

_WALK_AT = (1, 16)  # the graphs of each call site's 1st and 16th backward are walked
_MAX_SITES = 64
_FACT = "gets gradient, is in no optimizer and never changes"
_IF_FIXED = ". If it is meant to stay fixed, `requires_grad_(False)` says so and saves computing its gradient"
# Each of these is a cause and its advice.
_UNKNOWN = "", "pass it to {stepped}, or add it later with `add_param_group`"
_MADE_LATER = ": it was made after {stepped}", "create {stepped} after the last change to the model"
_IN_CONTAINER = ": it is held in a plain {}, which `parameters()` does not search"
_USE_MODULE_LIST = "use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`"


class ParameterNotOptimized(Rule):
    """This rule walks a few graphs, and looks up a parameter's module only if the next backward finds it unchanged."""

    def setup(self) -> None:
        self._backwards: Counter[object] = Counter()  # by call site
        self._noticed: dict[object, set[object]] = {}  # by call site: `stamp_of` each unoptimized parameter
        self._settled: set[int] = set()  # the ids of the parameters that were optimized once, or have been looked up
        self._searches = 0
        self._cases: list[Case] = []

    def before_step(self, step: Step, now: RunState) -> None:
        if step.optimizer.last_step is None:
            self._settled.update(map(id, step.optimizer.parameters()))
        if self._cases and step.optimizer.has_assigned_gradient():
            # Gradient that is assigned by hand may come from such a parameter, as when a meta-model takes its clone's.
            self._cases = [case for case in self._cases if case.optimizer is step.optimizer]

    def after_backward(self, backward: Backward, now: RunState) -> None:
        site = backward.identity
        if now.checks_fully and backward.receivers and len(self._backwards) <= _MAX_SITES:
            self._backwards[site] += 1
            if self._noticed.get(site) or self._backwards[site] in _WALK_AT:
                self.after_sampled_backward(backward)

    def after_sampled_backward(self, backward: Backward) -> bool:
        # The graph of a sharded model holds other tensors than its optimizer does.
        is_sharded = self.loop.shards.is_in_use or any(info.sharding is not None for info in self.gradients.mine())
        if backward.accumulates and self._searches < MAX_SEARCHES and not is_sharded:
            found = list(filter(self._lacks_optimizer, leaves_in(roots_of(backward.outputs))))
            before = self._noticed.pop(backward.identity, None)
            if found and not before:
                self._noticed[backward.identity] = set(map(stamp_of, found))
            elif before and (unchanged := [id(leaf) for leaf in found if stamp_of(leaf) in before]):
                self._look_up(unchanged, backward)
        return bool(self._noticed)

    def at_exit(self, now: RunState) -> Faults:
        return still_untrained(self, self._cases, _FACT, _IF_FIXED, "gets gradient but is in no optimizer so far")

    def _lacks_optimizer(self, leaf: Tensor) -> bool:
        is_unknown = type(leaf) is nn.Parameter and self.gradients.of(leaf) is None and id(leaf) not in self._settled
        return is_unknown and leaf.grad is not None

    def _look_up(self, parameters: list[int], backward: Backward) -> None:
        """Find the modules of the parameters with these ids, and add a case for each optimizer and cause."""
        self._searches += 1
        self._settled.update(parameters)
        # An optimizer that is older than the checker, and has not stepped yet, is known only to the heap.
        groups = (group for item in instances_of(Optimizer) for group in vars(item).get("param_groups", ()))
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        tree, wiring = ModuleTree(), self.loop.wiring
        held = {info: set(map(id, info.parameters())) for info in backward.receivers or self.gradients.mine()}
        by_cause: dict[object, tuple[Case, list[int]]] = {}
        for key in (key for key in reversed(parameters) if key in tree.owners and key not in optimized):
            module = tree.owners[key][0]
            if optimizer := _optimizer_around(module, tree, held):
                origin = wiring.made_after(module, optimizer.number)
                texts = _MADE_LATER if origin else _UNKNOWN
                if container := tree.container_of(key):
                    texts = _IN_CONTAINER.format(container), _USE_MODULE_LIST
                case = Case(optimizer, optimizer.created or backward.place, *texts, backward.iteration)
                case, keys = by_cause.setdefault((optimizer, texts), (case, []))
                case.origin = case.origin or origin
                keys.append(key)
        self._cases += [case.follow(wiring, tree, keys, awaits_gradient=False) for case, keys in by_cause.values()]


def _optimizer_around(module: nn.Module, tree: ModuleTree, held: dict[OptimizerInfo, set[int]]) -> OptimizerInfo | None:
    """Return the optimizer of the nearest enclosing module, or None if this seems to be a loss network or a teacher."""
    for link in [*tree.links_above(module), None] if module.training else ():
        trainable = tree.trainable(module)
        optimizer = next((info for info, keys in held.items() if not keys.isdisjoint(trainable)), None)
        if optimizer is not None or link is None or sounds_fixed(link.attribute, type(module).__name__):
            return optimizer
        module = link.parent
    return None
