"""A trial is one run of the user's program. This module holds what it is asked to do, and what it brings back.

runner.py pickles a `Trial` for worker.py, and gets an `Outcome` in return.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from gradsafe_plugins.fix.containment import Containment
from gradsafe_plugins.fix.files import Files
from gradsafe_plugins.job.launch import Program
from gradsafe_plugins.report.model import Finding, Frame, Report, Site

Line = Tuple[str, int]  # file and line
Stack = Tuple[Line, ...]  # the user's frames, outermost first

NO_OPTIMIZER = -1  # takes the place of an optimizer's number in a program that updates its weights by hand
_PATIENCE_ITERATIONS = 1000  # how long a run waits for a fault that starts late, or for an update under accumulation
_ITERATIONS_AFTER_FINDING = 3


def stack_of(frames: Sequence[Frame]) -> Stack:
    return tuple((frame.file, frame.line) for frame in frames)


def stack_at(site: Site | None) -> Stack:
    return stack_of(site.stack or [site]) if site else ()


class Digest(NamedTuple):
    """A Digest stands in for a tensor. The distance between two sets of projections estimates that of the tensors."""

    shape: tuple[int, ...]
    norm: float
    projections: tuple[float, ...]
    non_finite: int = 0  # how many elements are NaN or infinite


class Series(NamedTuple):
    """A Series names one quantity that is followed through a run."""

    kind: str  # "loss", "gradient", "state" (of a module), "variable" or "readout" (from `.item()` or `float()`)
    label: str


LOSSES = Series("loss", "a loss")
ESSENTIAL = ("loss", "gradient")  # these must always match; other kinds are dropped if two unedited runs disagree
FINAL = ("state", "variable")  # these kinds are measured once, at the end

Sample = List[Optional[Digest]]  # None stands for a missing gradient, which optimizers treat differently from zero
Measurements = Dict[Series, List[Sample]]


def only(kinds: tuple[str, ...], measured: Measurements) -> Measurements:
    return {series: samples for series, samples in measured.items() if series.kind in kinds}


@dataclass
class StopPoint:
    """A StopPoint says how far a run went, counted in backwards."""

    backwards: int = 0
    last_iteration_from: int | None = None  # the backwards before the last iteration; None if the program ended first


@dataclass(frozen=True)
class Trial:
    """A Trial says how to run the program once."""

    program: Program
    folder: str  # the working directory
    seconds: float  # the run is killed after this time
    containment: Containment
    ignore: Sequence[str] = ()
    files: Files = field(default_factory=dict)  # the run reads their edited contents in place of those on disk
    is_strict: bool = True  # a nondeterministic kernel raises an error
    checked: bool = True  # if False, the run is in plain PyTorch, with no checker and so no repair
    eager: bool = False  # torch.compile does nothing
    checkpoints: bool = True  # if False, `torch.utils.checkpoint` only calls its function
    iterations: int = 0  # the least number of iterations to run
    waits_for_finding: bool = False  # go on past `iterations` while nothing has been found
    stop_point: StopPoint | None = None  # if set, stop where that earlier run did instead
    left_out: dict[Stack, set[int]] = field(default_factory=dict)  # by backward, optimizers whose gradient is dropped
    expected: Measurements | None = None  # stop at the first difference from these
    sketches: bool = False  # record each step's gradient in `Outcome.updates`, to measure how far off it is

    def with_checkpoints(self) -> Trial:
        """Return the trial with checkpoints on. They update buffers twice, so only losses and gradients can match."""
        expected = self.expected if self.checkpoints else self.expected and only(ESSENTIAL, self.expected)
        return replace(self, checkpoints=True, expected=expected)


@dataclass
class Expressions:
    """These expressions name one optimizer, and a module with just its parameters, where a backward is called."""

    optimizer: str | None = None
    module: str | None = None
    has_frozen: bool = False  # some of the optimizer's parameters do not require grad


@dataclass
class BackwardCall:
    """A BackwardCall describes a line that calls backward. Optimizers are numbered in the order of their creation."""

    accumulates: bool  # False for autograd.grad
    names: dict[int, Expressions] = field(default_factory=dict)  # how that line can name each optimizer
    reaches: set[int] = field(default_factory=set)  # the optimizers whose parameters get its gradient
    last_before: set[int] = field(default_factory=set)  # optimizers that stepped before another backward reached them


@dataclass
class Facts:
    """Facts hold what the edits need to know about a run, beyond its findings."""

    backwards: dict[Stack, BackwardCall] = field(default_factory=dict)
    steps: dict[Stack, set[int]] = field(default_factory=dict)  # the optimizers that step at each call stack
    optimizers: dict[int, str] = field(default_factory=dict)  # each stepped optimizer's name in the findings
    inplace_set_at: dict[str, list[Stack]] = field(default_factory=dict)  # where each module got `inplace`
    compiled: set[Line] = field(default_factory=set)  # lines that run inside a torch.compile region
    imported: list[str] = field(default_factory=list)  # the user's own files
    # A line may overwrite a "weight" that an optimizer trains, the weight of a "target" network, or other "state".
    overwritten: dict[Line, str] = field(default_factory=dict)
    used_writes: set[Line] = field(default_factory=set)  # writes whose new values are saved before the backward


class Update(NamedTuple):
    """An Update is the gradient that an optimizer applies in one step."""

    iteration: int
    sample: Sample
    sketch: list[float]


@dataclass
class Outcome:
    """An Outcome holds what a trial measured."""

    report: Report = field(default_factory=Report)
    facts: Facts = field(default_factory=Facts)
    measured: Measurements = field(default_factory=dict)
    iterations: int = 0
    stop_point: StopPoint = field(default_factory=StopPoint)
    failure: str = ""  # how the run crashed, or how it differs from what was expected
    differs: bool = False  # the failure is such a difference
    has_ended: bool = False  # the program ended by itself, before it was stopped
    has_compiled: bool = False
    output: str = ""  # the end of what the program printed
    error_names: list[str] = field(default_factory=list)  # paths and addresses that may be behind the crash
    saved_bytes: int = 0  # the most that autograd held for one backward; only the checker measures it
    cloned_bytes: int = 0  # the most that the user's code cloned between two backwards
    updates: dict[int, list[Update]] = field(default_factory=dict)  # by the optimizer's number


class RunLimit:
    """A RunLimit decides when the first run has seen enough, and stops later runs at the same backward."""

    def __init__(self, trial: Trial) -> None:
        self.iterations = 0  # counts complete iterations; one ends when the same call stack runs backward again
        self.stop_point = StopPoint()
        self._trial = trial
        self._seen: set[Stack] = set()  # the backwards of the current iteration
        self._findings = 0
        self._found_at = 0  # the iteration of the latest new finding
        self.updates_since_finding = 0
        self._postponed = 0  # how often the current iteration's end was put off
        self._started = time.monotonic()

    @property
    def in_last_iteration(self) -> bool:
        start = (self._trial.stop_point or self.stop_point).last_iteration_from
        return start is not None and self.stop_point.backwards > start

    def admits(self, backward: Stack, findings: Sequence[Finding], optimizers: int) -> bool:
        """Count a backward, unless the run should stop before it."""
        if len(findings) != self._findings:
            self._findings, self._found_at, self.updates_since_finding = len(findings), self.iterations, 0
            self.stop_point.last_iteration_from = None
        is_new_iteration = self._starts_iteration(backward, findings)
        self.iterations += is_new_iteration
        if self._trial.stop_point is not None:
            if self.stop_point.backwards == self._trial.stop_point.backwards:
                return False
        elif is_new_iteration and self.in_last_iteration:
            return False
        elif is_new_iteration and self._is_enough(self.iterations + 1, optimizers):
            self.stop_point.last_iteration_from = self.stop_point.backwards
        self.stop_point.backwards += 1
        return True

    def _starts_iteration(self, backward: Stack, findings: Sequence[Finding]) -> bool:
        if backward not in self._seen:
            self._seen.add(backward)
            return False
        needing = (it.backward for it in findings if it.rule == "step-before-backward")
        if self._postponed < 2 and any(site and stack_of(site.stack) == backward for site in needing):
            # Do not end the iteration here: an edit may move a step past this backward, and the runs would then differ.
            self._postponed += 1
            return False
        self._seen, self._postponed = {backward}, 0
        return True

    def _is_enough(self, iterations: int, optimizers: int) -> bool:
        """Return whether the run has used half its time, or has done its iterations and a few steps after a finding."""
        if time.monotonic() - self._started > self._trial.seconds / 2:  # better a shorter comparison than a killed run
            return True
        if iterations < self._trial.iterations:
            return False
        waited = iterations - self._found_at
        is_impatient = waited >= _PATIENCE_ITERATIONS
        if not self._findings:
            return is_impatient or not self._trial.waits_for_finding
        has_updated = self.updates_since_finding >= 2 * min(optimizers, 2)
        return waited >= _ITERATIONS_AFTER_FINDING and (has_updated or is_impatient)
