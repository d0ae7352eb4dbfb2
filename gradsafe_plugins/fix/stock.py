"""How far the gradients of a run in stock PyTorch are from the exact ones."""

from __future__ import annotations

import math
from itertools import groupby, starmap
from typing import NamedTuple

from gradsafe_plugins.fix.comparison import same_sample
from gradsafe_plugins.fix.trial import Outcome, Update


class Deviation(NamedTuple):
    """What became of one optimizer's gradients."""

    optimizer: str  # empty for a program that has none
    updates: int  # that were compared
    errors: list[tuple[int, float]]  # of each wrong one: its iteration, and its distance relative to the exact norm
    is_inherited: bool  # it was still exact when another optimizer's first went wrong


def deviations(exact: Outcome, stock: Outcome) -> list[Deviation]:
    """Over the updates that both runs made. Each run follows its own weights."""
    pairs: dict[str, list[tuple[Update, Update]]] = {}
    for number, updates in exact.updates.items():
        # A gradient scaler may skip other steps in one run than in the other.
        ours, theirs = _by_time(updates), _by_time(stock.updates.get(number, []))
        for time, update in ours.items():
            if time in theirs and not _is_broken(update):
                pairs.setdefault(exact.facts.optimizers.get(number, ""), []).append((update, theirs[time]))
    errors = {name: sorted(filter(None, starmap(_error, compared))) for name, compared in pairs.items()}
    earliest = min((wrong[0][0] for wrong in errors.values() if wrong), default=0)
    found = []
    for name, wrong in errors.items():
        is_inherited = bool(wrong) and any(earliest <= update.iteration < wrong[0][0] for update, _ in pairs[name])
        found.append(Deviation(name, len(pairs[name]), wrong, is_inherited))
    return found


def _by_time(updates: list[Update]) -> dict[tuple[int, int], Update]:
    iterations = groupby(updates, lambda update: update.iteration)
    return {(iteration, index): update for iteration, group in iterations for index, update in enumerate(group)}


def _error(exact: Update, stock: Update) -> tuple[int, float] | None:
    if same_sample(stock.sample, exact.sample):
        return None
    norm = math.hypot(*(digest.norm for digest in exact.sample if digest))
    return exact.iteration, math.inf if _is_broken(stock) or not norm else math.dist(exact.sketch, stock.sketch) / norm


def _is_broken(update: Update) -> bool:
    return any(digest.non_finite for digest in update.sample if digest)
