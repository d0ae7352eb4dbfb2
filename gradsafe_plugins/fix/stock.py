"""How far the gradients of a run in stock PyTorch are from the exact ones."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby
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
    is_inherited: bool = False  # it was still exact when another optimizer's first went wrong


def deviations(exact: Outcome, stock: Outcome) -> list[Deviation]:
    """Over the updates that both runs made. Each run follows its own weights."""
    names = {number: name for name, numbers in exact.facts.optimizers.items() for number in numbers}
    pairs: dict[str, list[tuple[Update, Update]]] = {}
    for number, updates in exact.updates.items():
        # A gradient scaler may skip other steps in one run than in the other.
        ours, theirs = _by_time(updates), _by_time(stock.updates.get(number, []))
        both = [(update, theirs[time]) for time, update in ours.items() if time in theirs and not _is_broken(update)]
        pairs.setdefault(names.get(number, ""), []).extend(both)
    found = [_deviation(name, compared) for name, compared in pairs.items() if compared]
    earliest = min((deviation.first.iteration for deviation in found if deviation.first), default=0)
    for deviation in found:
        until = deviation.first.iteration if deviation.first else earliest
        deviation.is_inherited = any(earliest <= update.iteration < until for update, _ in pairs[deviation.optimizer])
    return found


def _by_time(updates: list[Update]) -> dict[tuple[int, int], Update]:
    iterations = groupby(updates, lambda update: update.iteration)
    return {(iteration, index): update for iteration, group in iterations for index, update in enumerate(group)}


def _deviation(optimizer: str, pairs: list[tuple[Update, Update]]) -> Deviation:
    errors = sorted(_error(exact, stock) for exact, stock in pairs if not same_sample(stock.sample, exact.sample))
    if not errors:
        return Deviation(optimizer, len(pairs))
    return Deviation(optimizer, len(pairs), errors[0], max(errors, key=lambda error: error.share))


def _error(exact: Update, stock: Update) -> Error:
    norm = math.hypot(*(digest.norm for digest in exact.sample if digest))
    share = math.inf if _is_broken(stock) or not norm else math.dist(exact.sketch, stock.sketch) / norm
    return Error(exact.iteration, share)


def _is_broken(update: Update) -> bool:
    return any(digest.non_finite for digest in update.sample if digest)
