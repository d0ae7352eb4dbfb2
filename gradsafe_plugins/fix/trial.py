"""What one run of the user's program is asked to do, how far it goes, and what it brings back."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Sequence, Tuple

from gradsafe_plugins.fix.comparison import ESSENTIAL, Measurements, Sample, only
from gradsafe_plugins.fix.containment import Containment
from gradsafe_plugins.job.launch import Program
from gradsafe_plugins.report.model import Finding, Frame, Report, Site

Line = Tuple[str, int]  # file and line
Stack = Tuple[Line, ...]  # the user's frames, outermost first

NO_OPTIMIZER = -1
# How long a run waits for a fault that starts late, or for an update under accumulation.
_PATIENCE_ITERATIONS = 1000
_ITERATIONS_AFTER_FINDING = 3


def stack_of(frames: Sequence[Frame]) -> Stack:
    return tuple((frame.file, frame.line) for frame in frames)


def stack_at(site: Site | None) -> Stack:
    return stack_of(site.stack or [site]) if site else ()


@dataclass
class Extent:
    """How far a run went, counted in backwards."""

    backwards: int = 0
    last_iteration_from: int | None = None  # None if the program ended by itself before that


@dataclass(frozen=True)
class Trial:
    """One run of the program, as it is asked of a worker."""

    program: Program
    folder: str  # the working directory
    seconds: float  # after which it is killed
    containment: Containment
    ignore: Sequence[str] = ()
    overlay: dict[str, bytes] = field(default_factory=dict)  # real path -> contents
    origins: dict[str, dict[int, int]] = field(default_factory=dict)  # real path -> edited line -> unedited line
    is_strict: bool = True  # a kernel that cannot repeat its results raises an error
    checked: bool = True  # False: stock PyTorch, with no checker and so no repair
    eager: bool = False  # torch.compile does nothing
    checkpoints: bool = True  # False: `torch.utils.checkpoint` only calls its function
    iterations: int = 0  # at least
    waits_for_finding: bool = False  # go on past `iterations` while nothing has been found
    extent: Extent | None = None  # if set, stop where that earlier run did instead
    left_out: dict[Stack, set[int]] = field(default_factory=dict)  # backward -> optimizers that get nothing from it
    expected: Measurements | None = None  # stop at the first difference from these
    sketches: bool = False  # record each update

    def with_checkpoints(self) -> Trial:
        """A recomputation updates BatchNorm's statistics and counters again, so only losses and gradients can match."""
        expected = self.expected if self.checkpoints else self.expected and only(ESSENTIAL, self.expected)
        return replace(self, checkpoints=True, expected=expected)


@dataclass
class Expressions:
    """Expressions for one optimizer and for exactly its parameters, valid where a backward is called."""

    optimizer: str | None = None
    module: str | None = None
    has_frozen: bool = False


@dataclass
class BackwardCall:
    """A place that calls backward. Optimizers are numbered in the order of their creation."""

    accumulates: bool  # False for autograd.grad
    names: dict[int, Expressions] = field(default_factory=dict)
    reaches: set[int] = field(default_factory=set)
    last_before: set[int] = field(default_factory=set)  # optimizers that stepped before another backward reached them


@dataclass
class Facts:
    """What edits need to know beyond the findings."""

    backwards: dict[Stack, BackwardCall] = field(default_factory=dict)
    steps: dict[Stack, set[int]] = field(default_factory=dict)
    optimizers: dict[int, str] = field(default_factory=dict)  # the names that findings use
    inplace_set_at: dict[str, list[Stack]] = field(default_factory=dict)  # by the path of a culprit's module
    compiled: set[Line] = field(default_factory=set)  # lines that run inside a torch.compile region
    imported: list[str] = field(default_factory=list)  # the user's own files
    overwritten: dict[Line, str] = field(default_factory=dict)  # by culprit: "weight", "target" or "state"
    used_writes: set[Line] = field(default_factory=set)  # culprits whose new values are saved before the backward


class Update(NamedTuple):
    """The gradient that an optimizer applies in one step."""

    iteration: int
    sample: Sample
    sketch: list[float]


@dataclass
class Outcome:
    """What a trial measured."""

    report: Report = field(default_factory=Report)
    facts: Facts = field(default_factory=Facts)
    measured: Measurements = field(default_factory=dict)
    iterations: int = 0
    extent: Extent = field(default_factory=Extent)
    failure: str = ""  # how it crashed, or how it differs from what was expected
    differs: bool = False
    has_ended: bool = False  # by itself, rather than at the limit
    has_compiled: bool = False
    output: str = ""  # the end of what it printed
    subjects: list[str] = field(default_factory=list)  # paths and addresses that the error may concern
    saved_bytes: int = 0  # for one backward, at most; measured only under the checker
    cloned_bytes: int = 0  # by the user's code between two backwards, at most
    updates: dict[int, list[Update]] = field(default_factory=dict)  # by the optimizer's number


class Horizon:
    """Decides when the first run has seen enough. Later runs stop at the same backward."""

    def __init__(self, trial: Trial) -> None:
        self.iterations = 0  # complete ones; an iteration ends when a place calls backward again
        self.extent = Extent()
        self._trial = trial
        self._seen: set[Stack] = set()
        self._findings = 0
        self._found_at = 0
        self.updates_since_finding = 0
        self._postponed = 0
        self._started = time.monotonic()

    @property
    def in_last_iteration(self) -> bool:
        start = (self._trial.extent or self.extent).last_iteration_from
        return start is not None and self.extent.backwards > start

    def admits(self, backward: Stack, findings: Sequence[Finding], optimizers: int) -> bool:
        """Count a backward, unless the run should stop before it."""
        if len(findings) != self._findings:
            self._findings, self._found_at, self.updates_since_finding = len(findings), self.iterations, 0
            self.extent.last_iteration_from = None
        is_new_iteration = self._starts_iteration(backward, findings)
        self.iterations += is_new_iteration
        if self._trial.extent is not None:
            if self.extent.backwards == self._trial.extent.backwards:
                return False
        elif is_new_iteration and self.in_last_iteration:
            return False
        elif is_new_iteration and self._is_enough(self.iterations + 1, optimizers):
            self.extent.last_iteration_from = self.extent.backwards
        self.extent.backwards += 1
        return True

    def _starts_iteration(self, backward: Stack, findings: Sequence[Finding]) -> bool:
        if backward not in self._seen:
            self._seen.add(backward)
            return False
        if self._postponed < 2 and any(_is_needed_by(finding, backward) for finding in findings):
            # An edit may move a step past this backward, so the runs would not be at the same point.
            self._postponed += 1
            return False
        self._seen, self._postponed = {backward}, 0
        return True

    def _is_enough(self, iterations: int, optimizers: int) -> bool:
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


def _is_needed_by(finding: Finding, backward: Stack) -> bool:
    site = finding.backward
    return finding.rule == "step-before-backward" and site is not None and stack_of(site.stack) == backward
