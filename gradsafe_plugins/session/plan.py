"""What is switched on, as one value that follows from where the run stands."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from gradsafe_plugins._torch.entry_points import OUT
from gradsafe_plugins._torch.self_test import Capabilities


class Phase(enum.Enum):
    """The values are those of `Checker.phase`."""

    OFF = "off"
    WATCHING = "watching"
    PATCHED = "patched"
    IDLE = "idle"


@dataclass(frozen=True)
class Patch:
    """What the known faults need in order to go on being repaired."""

    everywhere: bool = False  # hooks inside the victims' modules would not be enough
    guards_steps: bool = False
    kinds: frozenset[type] = frozenset()  # the classes of those modules
    modules: frozenset[int] | None = None  # their ids; None for every instance
    operations: frozenset[str] | None = None  # the guilty ones, if all victims are activations


@dataclass(frozen=True)
class Situation:
    """Where a run stands."""

    running: bool = True
    window_open: bool = True
    saw_forward: bool = False  # in this window
    patch: Patch | None = None
    wants_anomaly: bool = False
    has_side_doors: bool = False  # the program uses `.data`, or has readers
    writes_through_aliases: bool = False  # while a graph waits, so that a write may move no version
    has_threads: bool = False  # without our hooks, which may build a graph before any save is seen
    always_on: bool = False
    follows_gradients: bool = False  # the tripwire has met a step between a forward and its backward


@dataclass(frozen=True)
class Plan:
    """Everything that is switched on."""

    phase: Phase = Phase.OFF
    sentinel: bool = False  # the taps on backward, step and clear
    readers: bool = False  # the taps on Functions, hooks and other saved-tensor hooks
    records: bool = False  # saves that meet our hooks are recorded
    hooks_everywhere: bool = False
    scopes: Patch | None = None  # hooks inside these modules
    writes: bool = False
    gradients: bool = False  # whose gradient lies in each `.grad` is followed
    anomaly: bool = False
    operations: frozenset[str] | None = None  # the only writes that are tapped; None for all
    aliases: bool = False  # `.data` is followed, although no write is tapped yet
    functional_out: bool = False  # also `out=` of torch.nn.functional, which is not documented and costs every layer
    tripwire: bool = False  # writes to tensors that something else holds are copied first; while watching, it learns
    wrappers: bool = False  # DDP wrappers are noticed; once one is suspect, so are the program's collectives
    reductions: bool = False  # their forwards and reducers are followed
    clips: bool = False  # the taps on clips and scalers
    origins: bool = False  # where nodes and parameters are made is logged


def plan_for(situation: Situation, can: Capabilities) -> Plan:
    if not situation.running:
        return Plan()
    plan = _plan_while_running(situation, can)
    if situation.window_open:
        plan = replace(plan, reductions=can.reductions, origins=can.order)
    return replace(plan, wrappers=can.reductions, clips=can.clips)


def _plan_while_running(situation: Situation, can: Capabilities) -> Plan:
    sentinel, anomaly, patch = can.order, situation.wants_anomaly, situation.patch
    tripwire = situation.always_on and can.tripwire
    if situation.window_open:
        # Write taps wait for the first forward, so that what the program imports meets an untouched torch.
        writes = can.order and situation.saw_forward
        plan = Plan(Phase.WATCHING, sentinel, can.repair, can.repair, can.repair, None, writes, can.order, anomaly)
        return replace(
            plan, aliases=can.repair and situation.has_threads and not writes, functional_out=writes, tripwire=tripwire
        )
    if patch is None:
        # The tripwire cannot see into a checkpoint or a reader, so what is saved there is recorded.
        plan = Plan(Phase.IDLE, sentinel, can.repair, records=tripwire, writes=tripwire, anomaly=anomaly)
        return replace(plan, gradients=situation.follows_gradients, tripwire=tripwire)
    # A write that moves no version, or one that only a reader meets, could spoil a repair without a sign.
    everywhere = patch.everywhere or situation.writes_through_aliases
    operations = None if situation.has_side_doors or everywhere or tripwire else patch.operations
    gradients = patch.guards_steps or situation.follows_gradients
    plan = Plan(Phase.PATCHED, sentinel, True, True, everywhere, patch, True, gradients, anomaly, operations)
    functional_out = everywhere or patch.operations is None or OUT in patch.operations
    return replace(plan, functional_out=functional_out, tripwire=tripwire)
