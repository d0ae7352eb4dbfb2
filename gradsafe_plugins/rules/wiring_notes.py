"""What the two notes on parameters have in common: their suspects, grouped by module and by cause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Iterator

from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.wiring import Unmoved, Wiring
from gradsafe_plugins.report.phrases import counted
from gradsafe_plugins.rules.rule import listed
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place, line_of

MAX_SEARCHES = 4  # of the heap, by each rule
_LEAST_STEPS = 3  # in which a suspect could have moved


@dataclass
class Case:
    """Suspects with one cause. They are named while the program's variables are still there."""

    optimizer: OptimizerInfo
    place: Place | None
    cause: str
    advice: str
    groups: dict[str, list[Unmoved]]
    iteration: int  # in which they were first suspected
    origin: Place | None = None


def grouped(
    wiring: Wiring, tree: ModuleTree, parameters: Collection[int], optimizer: OptimizerInfo, awaits_gradient: bool
) -> dict[str, list[Unmoved]]:
    """From now on they are followed."""
    return {
        name: list(filter(None, (wiring.suspect(*member, optimizer, awaits_gradient) for member in members)))
        for name, members in tree.groups(parameters, wiring.name_of).items()
    }


def verdicts(wiring: Wiring, cases: list[Case]) -> Iterator[list[tuple[Case, str]]]:
    """For each line, as a finding has one: the cases that stand, each with words for its parameters."""
    by_line: dict[object, dict[tuple[str, object], tuple[Case, dict[str, int]]]] = {}
    for case in cases:
        for name, members in case.groups.items():
            left = sum(wiring.still_suspects(item, _LEAST_STEPS) for item in members)
            if left:
                causes = by_line.setdefault(line_of(case.place), {})
                counts = causes.setdefault((case.cause, case.optimizer), (case, {}))[1]
                counts[name] = max(left, counts.get(name, 0))
    for causes in by_line.values():
        yield [
            (case, f"{listed(list(counts))} ({counted(sum(counts.values()), 'parameter')})")
            for case, counts in causes.values()
        ]
