"""This module holds what `parameter-not-optimized` and `parameter-without-gradient` share.

Both find parameters that seem to be left out of training, and report them at exit if they still have not changed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection

from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.wiring import Unmoved, Wiring
from gradsafe_plugins.report.phrases import counted
from gradsafe_plugins.rules.rule import Fault, Faults, Rule, listed
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place, line_of

MAX_SEARCHES = 4  # how often each rule may search the heap
_MIN_STEPS = 3  # a parameter is reported only if it has not changed for this many steps


@dataclass
class Case:
    """A case holds the parameters that seem untrained for one reason."""

    optimizer: OptimizerInfo
    place: Place | None
    cause: str
    advice: str
    iteration: int  # the iteration in which they were found
    origin: Place | None = None
    groups: dict[str, list[Unmoved]] = field(default_factory=dict)  # by the name of their module

    def follow(self, wiring: Wiring, tree: ModuleTree, keys: Collection[int], awaits_gradient: bool) -> Case:
        """Start to follow the parameters with these ids. Name them now, while the program's variables still exist."""
        for name, members in tree.groups(keys, wiring.name_of).items():
            followed = (wiring.suspect(*member, self.optimizer, awaits_gradient) for member in members)
            self.groups[name] = list(filter(None, followed))
        return self


def still_untrained(rule: Rule, cases: list[Case], fact: str, if_fixed: str, hint: str) -> Faults:
    """Yield a fault for each line whose parameters have not changed. `fact` and `hint` follow their names."""
    by_line: dict[object, dict[object, tuple[Case, dict[str, int]]]] = {}
    for case in cases:
        for name, members in case.groups.items():
            if left := sum(rule.loop.wiring.still_suspects(item, _MIN_STEPS) for item in members):
                causes = by_line.setdefault(line_of(case.place), {})
                counts = causes.setdefault((case.cause, case.optimizer), (case, {}))[1]
                counts[name] = max(left, counts.get(name, 0))
    for causes in by_line.values():
        totals = ((case, list(counts), sum(counts.values())) for case, counts in causes.values())
        named = [(case, f"{listed(names)} ({counted(total, 'parameter')})") for case, names, total in totals]
        message = "\n".join(f"{names} {fact}{case.cause}" for case, names in named)
        advice = "; ".join(dict.fromkeys(case.advice for case, _ in named)) + if_fixed
        first, names = named[0]
        fault = Fault(rule, first.place, message, advice, {"stepped": first.optimizer}, origin=first.origin)
        fault.iteration, fault.hint = first.iteration, f"{names} {hint}"
        yield fault
