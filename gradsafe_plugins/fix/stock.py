"""How far the gradients of stock PyTorch were from the exact ones, where a fault raises no error."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradsafe_plugins.fix.comparison import same_sample
from gradsafe_plugins.fix.trial import Outcome, Update


class Error(NamedTuple):
    """The distance from the exact gradient, as a share of that gradient's norm."""

    iteration: int
    share: float


@dataclass
class Deviation:
    """What became of one optimizer's gradients."""

    optimizer: str  # empty for a program that has none
    updates: int  # that were compared
    first: Error | None = None
    largest: Error | None = None
    is_inherited: bool = False  # it was exact until another optimizer's wrong update had changed the weights


def deviations(exact: Outcome, stock: Outcome) -> list[Deviation]:
    """Over the updates that both runs made. Each run follows its own weights."""
    names = {number: name for name, numbers in exact.facts.optimizers.items() for number in numbers}
    pairs: dict[str, list[tuple[Update, Update]]] = {}
    for number, updates in exact.updates.items():
        pairs.setdefault(names.get(number, ""), []).extend(zip(updates, stock.updates.get(number, ())))
    found = [_deviation(name, compared) for name, compared in pairs.items() if compared]
    earliest = min((deviation.first.iteration for deviation in found if deviation.first), default=0)
    for deviation in found:
        deviation.is_inherited = deviation.first is not None and deviation.first.iteration > earliest
    return found


def _deviation(optimizer: str, pairs: list[tuple[Update, Update]]) -> Deviation:
    errors = sorted(_error(exact, stock) for exact, stock in pairs if not same_sample(stock.sample, exact.sample))
    if not errors:
        return Deviation(optimizer, len(pairs))
    return Deviation(optimizer, len(pairs), errors[0], max(errors, key=lambda error: error.share))


def _error(exact: Update, stock: Update) -> Error:
    norm = math.hypot(*(digest.norm for digest in exact.sample if digest))
    is_broken = any(digest.non_finite for digest in stock.sample if digest)
    return Error(exact.iteration, math.inf if is_broken or not norm else math.dist(exact.sketch, stock.sketch) / norm)
