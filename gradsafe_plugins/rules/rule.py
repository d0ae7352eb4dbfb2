"""This module defines `Rule`, which every rule subclasses, and the objects that a rule gets and returns.

The session (session/policy.py) calls each rule at every backward, at every optimizer step and when the run ends. A rule
only reads, and returns a `Fault` for each mistake that it sees. The session turns that into a finding, shows it once
for each line, and stops the run if the fault has `stops=True`. An error needs that unless it has been repaired.

The rule `step-with-zero-lr` would be two files. The first is rules/step_with_zero_lr.py, with imports from here:

    class StepWithZeroLr(Rule):
        '''This rule reports a step that cannot change any weight.'''

        def before_step(self, step: Step, now: RunState) -> Faults:
            optimizer = step.optimizer.optimizer()  # `step.optimizer` is an `OptimizerInfo`; see loop/events.py
            if optimizer is not None and all(group["lr"] == 0 for group in optimizer.param_groups):
                message, advice = "{stepped} steps with a learning rate of 0", "give {stepped} a positive `lr`"
                yield Fault(self, step.place, message, advice, {"stepped": step.optimizer})

The second is explanations/step-with-zero-lr.md, which registers the rule and gives its severity. Start from a copy of
another page, and give it the next free `position`. tests/cli/test_explain.py runs the page's two programs, and expects
your finding from the first and none from the second. Finally, run `gradsafe explain --markdown > docs/rules.md`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Iterable, List, NamedTuple, Sequence

from gradsafe_plugins.explanations import SEVERITIES
from gradsafe_plugins.loop.events import Backward, OptimizerInfo, Read, Step
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.source.places import Place

# A small rule needs no other import. `Backward` and `Step` each describe one call, and list their fields.
__all__ = ["Backward", "Fault", "Faults", "Order", "Rule", "RunState", "Step", "listed"]


class RunState(NamedTuple):
    """A `RunState` tells a rule how far the run has come, and how much work it may do now."""

    checks_order: bool  # gradsafe has seen every backward, step and `zero_grad`, so a missing one is really missing
    on_violation: str  # the user's setting: "patch", "raise", "anomaly" or "warn"
    anomaly_on: bool = False  # gradsafe has switched PyTorch's anomaly mode on
    iteration: int = 0  # counted from 0
    accumulation_start: int = 0  # the first iteration whose gradient the next step should apply
    updates: int = 0  # how many of the fully checked iterations had a step
    in_scaler_step: bool = False  # `GradScaler.step` is running
    accumulation_serial: int = 0  # the `serial` (the number in the order of all events) at which accumulation began
    checks_fully: bool = False  # this is one of the first `check_iters` iterations, so a rule may walk the graph
    reads_values: bool = False  # a rule may read the values of tensors, which waits for the device


@dataclass
class Fault:
    """A `Fault` is one occurrence of a fault. Only the first four fields are required.

    A `Place` is a stack of the user's lines. Rules take one from an event, such as `step.place`.
    """

    rule: Rule
    culprit: Place | None  # the line that the user has to change, if it is known
    message: str  # what is wrong, in lower case and with no full stop
    advice: str  # what to do about it, in the same style
    # For each key, such as "stepped", the texts may hold "{stepped}", which becomes the user's name for that optimizer.
    optimizers: dict[str, OptimizerInfo] = field(default_factory=dict)
    operation: str | None = None  # the in-place operation at the culprit, such as "add_"
    # The lines that saved an overwritten tensor. An error that has some, and does not stop, is shown as repaired.
    victims: Sequence[Read] = ()
    backward: Backward | None = None  # a backward whose line is shown too
    origin: Place | None = None  # the line that made the tensor or the parameter
    since: int | None = None  # the `serial` of the first event to show, if the finding shows the order of events
    order_note: str = ""  # the advice in a few words, for `Rule.corrected_order` to use
    stops: bool = False  # the run must not go on
    stock_raises: bool = False  # PyTorch would raise without gradsafe too
    skips_step: bool = False  # the coming optimizer step must be skipped
    only_warns: bool = False  # this occurrence is a warning, whatever the severity of the rule
    forward_traceback: str | None = None  # the traceback that anomaly mode recorded
    iteration: int | None = None  # the iteration of the fault, if that is not the current one
    overrules: Sequence[tuple[str, Place | None]] = ()  # the rule and the culprit of each finding that this replaces
    hint: str = ""  # for `at_exit`: a line to print after the first `check_iters` iterations, long before the finding

    @property
    def severity(self) -> str:
        return "warning" if self.only_warns else SEVERITIES[self.rule.name]


Faults = Iterable[Fault]
Order = List[TimelineEntry]


class Rule:
    """A rule finds one kind of fault. Override the methods that it needs, and change nothing of the user's program.

    Each run makes one instance. `after_backward` and `before_step` run in every iteration, so keep them cheap. They
    may return None if they only take notes. `self.loop` holds all that is known about the training loop,
    `self.gradients` says which backwards have added to each `.grad`, and `self.replicas` describes the DDP models.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2].replace("_", "-")

    def __init__(self, loop: Loop, replicas: Replicas) -> None:
        self.loop = loop
        self.gradients = loop.gradients
        self.replicas = replicas
        self.setup()

    def setup(self) -> None:
        """Create the state that the rule keeps during a run."""

    def after_backward(self, backward: Backward, now: RunState) -> Faults | None:
        """Check a `backward` or `autograd.grad` that has returned or raised. Its graph can still be walked."""
        return ()

    def after_failed_backward(self, backward: Backward) -> None:
        """Take notes for `at_error` from the graph of a backward that has raised."""

    def after_sampled_backward(self, backward: Backward) -> bool:
        """Take notes from one of a few backwards after the first `check_iters` iterations. Return True for the next."""
        return False

    def before_step(self, step: Step, now: RunState) -> Faults | None:
        """Check a step that is about to apply the parameters' `.grad`.

        This is not called where DeepSpeed or FSDP1 hides the gradients, or after a stop that the program has caught.
        """
        return ()

    def at_exit(self, now: RunState) -> Faults:
        """Report what only a whole run can show. This is also called earlier, for hints, so keep the state."""
        return ()

    def at_error(self, error: BaseException) -> Faults:
        """Explain the exception that has ended the run. The session then does not call `at_exit`."""
        return ()

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        """Return the events in the order that fixes a fault with a `since`, or [] if no such order is known.

        The rule may change `order` in place. `names` has the user's name for each key of `fault.optimizers`.
        """
        return []


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return the names as they are written in a message, such as "`a`, `b`, `c` and 2 more"."""
    shown = [f"`{name}`" for name in names[:most]] + [f"{len(names) - most} more"] * (len(names) > most)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
