"""This module judges whether two runs computed the same thing, and measures how far apart their gradients are.

recorder.py compares while a trial runs, so as to stop at the first difference. search.py compares finished trials.
"""

from __future__ import annotations

import math
from collections import Counter
from itertools import groupby, starmap
from typing import NamedTuple

from gradsafe_plugins.fix.trial import ESSENTIAL, FINAL, Digest, Measurements, Outcome, Sample, Series, Update, only

TOLERANCE = 2e-5  # relative to a tensor's norm; a clone can change the order in which a kernel adds
_NOISE_FLOOR = 1e-6  # relative to a sample's largest norm; a bias before a norm layer gets only rounding error
_COMPILED_TOLERANCE = 1e-3  # eager and compiled kernels round differently
_COMPILED_SAMPLES = 3  # training amplifies that rounding, so only this many losses and gradients are compared
_REORDERING = 8  # a loss may match any of this many expected ones, since an edit may reorder the backwards


class Comparison:
    """A Comparison checks each sample as a run measures it. Its methods return a difference in words, or ""."""

    def __init__(self, expected: Measurements) -> None:
        self._expected = expected
        # An edit that moves a statement changes the order of the losses and of the numbers that the program reads.
        self._unmatched = {series: list(expected[series]) for series in expected if series.kind in ("loss", "readout")}
        self._counts: Counter[Series] = Counter()

    def add(self, series: Series, sample: Sample) -> str:
        index = self._counts[series]
        self._counts[series] += 1
        if series in self._unmatched:
            for position, candidate in enumerate(self._unmatched[series][:_REORDERING]):
                if same_sample(sample, candidate):
                    del self._unmatched[series][position]
                    return ""
            return f"{series.label} differs"
        wanted = self._expected.get(series)
        if wanted is None:
            return ""
        if index >= len(wanted):
            return f"{series.label} occurs more often"
        return "" if same_sample(sample, wanted[index]) else f"{series.label} differs"

    def finish(self) -> str:
        for series, samples in self._expected.items():
            # Missing final state is no difference: the garbage collector decides when a discarded module goes.
            if series.kind not in FINAL and self._counts[series] < len(samples):
                return f"{series.label} occurs {self._counts[series]} times instead of {len(samples)}"
        return ""


def difference(measured: Measurements, expected: Measurements) -> str:
    """Describe the first way in which a finished run is not as expected, or return an empty string."""
    comparison = Comparison(expected)
    found = (comparison.add(series, sample) for series, samples in measured.items() for sample in samples)
    return next(filter(None, found), "") or comparison.finish()


def loses_gradient(measured: Measurements, expected: Measurements) -> bool:
    """Return whether a parameter that was expected to get gradient never does."""

    def trained(run: Measurements) -> set[tuple[Series, int]]:
        samples = ((series, sample) for series, samples in only(("gradient",), run).items() for sample in samples)
        return {(series, at) for series, sample in samples for at, it in enumerate(sample) if it and it.norm}

    return not trained(expected) <= trained(measured)


def repeatable(first: Measurements, second: Measurements) -> Measurements:
    """Return the losses and gradients of `first`, and each other series in it that `second` reproduces."""
    return {
        series: samples
        for series, samples in first.items()
        if series.kind in ESSENTIAL
        or (len(samples) == len(second.get(series, ())) and all(map(same_sample, samples, second[series])))
    }


def compiled_difference(compiled: Measurements, eager: Measurements) -> str:
    """Say how a compiled run's first losses and gradients differ from an eager run's beyond rounding, or return ""."""
    for series, wanted in only(ESSENTIAL, eager).items():
        got = compiled.get(series, [])
        pairs = list(zip(got, wanted))[:_COMPILED_SAMPLES]
        if len(got) != len(wanted) or not all(same_sample(*pair, _COMPILED_TOLERANCE) for pair in pairs):
            return f"{series.label} differs"
    return ""


def same_sample(got: Sample, wanted: Sample, tolerance: float = TOLERANCE) -> bool:
    floor = _NOISE_FLOOR * (tolerance / TOLERANCE) * max((digest.norm for digest in wanted if digest), default=0.0)
    return len(got) == len(wanted) and all(_same(a, b, tolerance, floor) for a, b in zip(got, wanted))


def _same(got: Digest | None, wanted: Digest | None, tolerance: float, floor: float) -> bool:
    if got is None or wanted is None:
        return got is wanted
    if got.shape != wanted.shape or got.non_finite != wanted.non_finite:
        return False
    distance = math.dist(got.projections, wanted.projections) / math.sqrt(len(wanted.projections))
    return distance <= tolerance * wanted.norm + floor


class Deviation(NamedTuple):
    """A Deviation says how far one optimizer's gradients were from the correct ones."""

    optimizer: str  # empty for a program that has none
    updates: int  # how many of its steps were compared
    errors: list[tuple[int, float]]  # each wrong update's iteration, and its distance relative to the correct norm
    is_inherited: bool  # this optimizer's gradients went wrong only after another optimizer's had


def deviations(correct: Outcome, other: Outcome) -> list[Deviation]:
    """Measure how far the gradients of `other` are from those of `correct`. Each run follows its own weights."""
    pairs: dict[str, list[tuple[Update, Update]]] = {}
    for number, updates in correct.updates.items():
        others = other.updates.get(number, [])
        if other.iterations != correct.iterations and len(others) == len(updates):  # findings affect the count
            others = [Update(old.iteration, new.sample, new.sketch) for old, new in zip(updates, others)]
        # A gradient scaler may skip other steps in one run than in the other.
        ours, theirs = _by_time(updates), _by_time(others)
        for time, update in ours.items():
            if time in theirs and not _has_non_finite(update):
                pairs.setdefault(correct.facts.optimizers.get(number, ""), []).append((update, theirs[time]))
    errors = {name: sorted(filter(None, starmap(_error, compared))) for name, compared in pairs.items()}
    earliest = min((wrong[0][0] for wrong in errors.values() if wrong), default=0)
    found = []
    for name, wrong in errors.items():
        is_inherited = bool(wrong) and any(earliest <= update.iteration < wrong[0][0] for update, _ in pairs[name])
        found.append(Deviation(name, len(pairs[name]), wrong, is_inherited))
    return found


def _by_time(updates: list[Update]) -> dict[tuple[int, int], Update]:
    """Key each update by its iteration and its position within that iteration."""
    iterations = groupby(updates, lambda update: update.iteration)
    return {(iteration, index): update for iteration, group in iterations for index, update in enumerate(group)}


def _error(correct: Update, other: Update) -> tuple[int, float] | None:
    """Return the update's iteration and its distance relative to the correct norm, or None if the two match."""
    if same_sample(other.sample, correct.sample):
        return None
    norm = math.hypot(*(digest.norm for digest in correct.sample if digest))
    return correct.iteration, math.inf if _has_non_finite(other) or not norm else math.dist(
        correct.sketch, other.sketch
    ) / norm


def _has_non_finite(update: Update) -> bool:
    return any(digest.non_finite for digest in update.sample if digest)
