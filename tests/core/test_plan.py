"""What is switched on, for each phase and each set of capabilities."""

import dataclasses
import itertools

import pytest
from torch import nn

from gradsafe_plugins._torch.self_test import Capabilities
from gradsafe_plugins.session.plan import Patch, Phase, Plan, Situation, plan_for

FULL = Capabilities()
NOTHING = Capabilities(**{field.name: False for field in dataclasses.fields(Capabilities)})
NO_REPAIR = dataclasses.replace(NOTHING, order=True)

IN_MODULES = Patch(kinds=frozenset([nn.Linear]))
OF_ONE_OPERATION = Patch(kinds=frozenset([nn.Linear]), operations=frozenset(["add_"]))
EVERYWHERE = Patch(everywhere=True)
OF_STEPS = Patch(guards_steps=True, kinds=frozenset([nn.Linear]))

SITUATIONS = {
    "stopped": (Situation(running=False, saw_forward=True, patch=EVERYWHERE, wants_anomaly=True), Phase.OFF),
    "before a forward": (Situation(), Phase.WATCHING),
    "threads before a forward": (Situation(has_threads=True), Phase.WATCHING),
    "watching with threads": (Situation(saw_forward=True, has_threads=True), Phase.WATCHING),
    "watching": (Situation(saw_forward=True), Phase.WATCHING),
    "watching again": (Situation(saw_forward=True, patch=IN_MODULES), Phase.WATCHING),
    "idle": (Situation(window_open=False, saw_forward=True), Phase.IDLE),
    "modules patched": (Situation(window_open=False, patch=IN_MODULES), Phase.PATCHED),
    "all patched": (Situation(window_open=False, patch=EVERYWHERE), Phase.PATCHED),
    "steps patched": (Situation(window_open=False, patch=OF_STEPS), Phase.PATCHED),
    "learning": (Situation(saw_forward=True, always_on=True), Phase.WATCHING),
    "always on": (Situation(window_open=False, always_on=True), Phase.IDLE),
    "always on, patched": (Situation(window_open=False, patch=OF_ONE_OPERATION, always_on=True), Phase.PATCHED),
    "tripped by a step": (Situation(window_open=False, always_on=True, follows_gradients=True), Phase.IDLE),
}

# Without repair nothing is ever patched.
TABLE = [
    ("stopped", FULL, ""),
    ("stopped", NO_REPAIR, ""),
    ("stopped", NOTHING, ""),
    ("before a forward", FULL, "sentinel readers records hooks_everywhere gradients"),
    ("before a forward", NO_REPAIR, "sentinel gradients"),
    ("before a forward", NOTHING, ""),
    ("threads before a forward", FULL, "sentinel readers records hooks_everywhere aliases gradients"),
    ("threads before a forward", NO_REPAIR, "sentinel gradients"),
    ("watching with threads", FULL, "sentinel readers records hooks_everywhere writes gradients"),
    ("watching", FULL, "sentinel readers records hooks_everywhere writes gradients"),
    ("watching", NO_REPAIR, "sentinel writes gradients"),
    ("watching", NOTHING, ""),
    ("watching again", FULL, "sentinel readers records hooks_everywhere writes gradients"),
    ("idle", FULL, "sentinel readers"),
    ("idle", NO_REPAIR, "sentinel"),
    ("idle", NOTHING, ""),
    ("modules patched", FULL, "sentinel readers records scopes writes"),
    ("all patched", FULL, "sentinel readers records hooks_everywhere scopes writes"),
    ("steps patched", FULL, "sentinel readers records scopes writes gradients"),
    ("learning", FULL, "sentinel readers records hooks_everywhere writes gradients tripwire"),
    ("always on", FULL, "sentinel readers records writes tripwire"),
    ("always on", NO_REPAIR, "sentinel"),
    ("always on, patched", FULL, "sentinel readers records scopes writes tripwire"),
    ("tripped by a step", FULL, "sentinel readers records writes gradients tripwire"),
]
TESTED_APART = ("phase", "functional_out", "wrappers", "reductions", "clips", "origins")
NAMES = {FULL: "full", NO_REPAIR: "no repair", NOTHING: "nothing"}
RUNNING = [name for name, (situation, _) in SITUATIONS.items() if situation.running]


def switched_on(plan):
    return {
        field.name for field in dataclasses.fields(Plan) if field.name not in TESTED_APART and getattr(plan, field.name)
    }


@pytest.mark.parametrize(("name", "can", "expected"), TABLE, ids=[f"{name}, {NAMES[can]}" for name, can, _ in TABLE])
def test_switches(name, can, expected):
    situation, phase = SITUATIONS[name]
    plan = plan_for(situation, can)
    assert (plan.phase, switched_on(plan)) == (phase, set(expected.split()))


@pytest.mark.parametrize("name", SITUATIONS)
def test_wrappers_are_noticed_throughout_and_their_reducers_followed_only_while_watching(name):
    situation, phase = SITUATIONS[name]
    plan = plan_for(situation, FULL)
    assert (plan.wrappers, plan.reductions) == (phase is not Phase.OFF, phase is Phase.WATCHING)
    assert plan_for(situation, Capabilities(reductions=False)) == dataclasses.replace(
        plan, wrappers=False, reductions=False
    )


@pytest.mark.parametrize("name", SITUATIONS)
def test_clips_are_tapped_throughout_and_origins_logged_only_while_watching(name):
    situation, phase = SITUATIONS[name]
    plan = plan_for(situation, FULL)
    assert (plan.clips, plan.origins) == (phase is not Phase.OFF, phase is Phase.WATCHING)
    assert plan_for(situation, Capabilities(clips=False)) == dataclasses.replace(plan, clips=False)


@pytest.mark.parametrize("patch", [IN_MODULES, EVERYWHERE, OF_STEPS])
def test_the_scopes_are_those_of_the_patch(patch):
    assert plan_for(Situation(window_open=False, patch=patch), FULL).scopes == patch


@pytest.mark.parametrize("name", RUNNING)
def test_anomaly_mode_changes_no_other_switch(name):
    situation, _ = SITUATIONS[name]
    plan = plan_for(dataclasses.replace(situation, wants_anomaly=True), FULL)
    assert plan == dataclasses.replace(plan_for(situation, FULL), anomaly=True)


@pytest.mark.parametrize("name", RUNNING)
def test_minor_capabilities_change_no_switch(name):
    situation, _ = SITUATIONS[name]
    flags = itertools.product([True, False], repeat=2)
    plans = {plan_for(situation, Capabilities(checkpoints=first, stock_slots=second)) for first, second in flags}
    assert plans == {plan_for(situation, FULL)}
