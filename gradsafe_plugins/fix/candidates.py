"""This module chooses the kinds of edit that might fix a finding, the most natural first, for search.py to try."""

from __future__ import annotations

import re
from itertools import chain
from typing import Iterator, Sequence, Tuple

from gradsafe_plugins.fix import detach_edits, inplace_edits, loop_edits, safe_edits
from gradsafe_plugins.fix.syntax import Edit, NotTried, Workspace
from gradsafe_plugins.fix.trial import Facts, Outcome, Stack, stack_at
from gradsafe_plugins.report.model import Finding, Site
from gradsafe_plugins.report.phrases import location

LEAK, EARLY_STEP, MUTATION = "gradient-leak", "step-before-backward", "saved-tensor-mutated"
EDITABLE_RULES = (LEAK, EARLY_STEP, MUTATION)

Kind = Tuple[str, Iterator[Edit]]  # the name of a kind of edit, and a generator of such edits

_CALLERS = 3  # how many frames, from the innermost, are searched for a place to edit
_CHECKPOINTS = re.compile(rb"utils\.checkpoint|utils import .*checkpoint|(gradient|activation)_checkpoint")


def editable(outcome: Outcome) -> list[Finding]:
    """Return the findings of a run that an edit might fix, in the order in which they are tackled."""
    return [finding for rule in EDITABLE_RULES for finding in outcome.report.findings if finding.rule == rule]


def name_of(finding: Finding) -> str:
    site = finding.culprit or next(iter(finding.victims), None)
    return f"the {finding.rule} finding" + (f" at {location(site)}" if site else "")


def why_none_is_safe(workspace: Workspace, facts: Facts, finding: Finding, has_leak: bool) -> str:
    """Say why saving a copy would hide PyTorch's error and might leave a wrong gradient, or return "" if it is safe."""
    kind = _overwritten(facts, finding)
    if _is_ascent(facts, finding):
        return "the weights move between two backwards, as in SAM, and copies of the old ones would make it plain SGD"
    if finding.rule == LEAK or (finding.rule == EARLY_STEP and has_leak) or any(shared_gradients(finding)):
        return "a loss reaches two optimizers, and only you know which of them it should train"
    if kind in ("weight", "target") and not facts.steps:
        return "the weights are updated by hand, and copies could hide a stray gradient or an earlier step's graph"
    files = facts.imported if kind or finding.rule == EARLY_STEP else []
    file = next((file for file in files if _CHECKPOINTS.search(workspace.contents(file))), None)
    return f"{file} uses checkpoints, whose recomputation would read the new values" if file else ""


def safe_kinds(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Kind]:
    """Yield the kinds of edit that can make the default diff."""
    if finding.rule == MUTATION:
        yield "a safe out-of-place form", safe_edits.out_of_place(workspace, finding)
    yield "a safe clone", safe_edits.clones(workspace, facts, finding)
    yield "a `with` block", safe_edits.hooks(workspace, facts, finding)


def short_kinds(
    workspace: Workspace, facts: Facts, findings: Sequence[Finding], others: Sequence[Finding]
) -> Iterator[Kind]:
    """Yield the kinds of alternative for `findings`: one finding, or all the leaks, which must be fixed together."""
    finding = findings[0]
    culprit, backward = stack_at(finding.culprit), stack_at(finding.backward)
    # One edit can fix all the early steps before this backward, such as those of SAC's two critics.
    alike = [it for it in others if it.rule == finding.rule and stack_at(it.backward) == backward]
    alike = [it for it in alike if it is finding or _overwritten(facts, it) == "weight"]
    culprits = sorted(stack_at(it.culprit) for it in alike)
    victims = [stack_at(victim) for it in alike for victim in it.victims]
    again = "running the forward again", loop_edits.forward_again(workspace, facts, culprits[-1], backward, victims)
    kind = _overwritten(facts, finding)
    if finding.rule == LEAK:
        yield "inputs=", loop_edits.restrictions(workspace, facts.backwards, leaks(facts, findings))
    elif finding.rule == EARLY_STEP:
        # The backward may need the stepped weights only for gradients that nobody uses.
        yield (
            "inputs=",
            loop_edits.restrictions(workspace, facts.backwards, {backward: facts.steps.get(culprit, set())}),
        )
        yield "moving the step", loop_edits.move_step(workspace, facts, culprit, backward)
        if len(culprits) > 1:
            yield "moving the backward", loop_edits.move_backward(workspace, facts, culprits[0], backward)
        if len(facts.steps.get(culprit, ())) > 1 and backward in facts.backwards:
            yield "detach()", detach_edits.detach_other_agents(workspace, backward)
        else:
            yield "detach()", detach_edits.detach_shared(workspace, facts, finding)
        yield again
    elif _is_ascent(facts, finding):
        yield again
    elif site := finding.culprit:
        if kind == "target" and facts.steps:
            yield "no_grad", detach_edits.no_grad(workspace, finding)
        yield (
            "changing the in-place operation",
            chain(_out_of_place(workspace, facts, site), _clones(workspace, culprit)),
        )
        yield "moving the in-place operation", loop_edits.move_write(workspace, facts, culprit, backward)
        if kind == "weight" and culprit[-1] not in facts.used_writes:  # otherwise the loss needs old and new values
            yield again


def _overwritten(facts: Facts, finding: Finding) -> str | None:
    """Return what the faulty line overwrote ("weight", "target" or "state"), or else None, as for an activation."""
    return facts.overwritten.get((finding.culprit.file, finding.culprit.line)) if finding.culprit else None


def _is_ascent(facts: Facts, finding: Finding) -> bool:
    """Return whether trained weights move between two backwards of one step, after the forward, as they do in SAM."""
    culprit, backward = stack_at(finding.culprit), stack_at(finding.backward)
    if finding.rule != MUTATION or _overwritten(facts, finding) != "weight" or backward not in facts.backwards:
        return False
    # Two stacks compare by the first frame in which they differ, so `<` means "is further up in the source".
    saved = min(map(stack_at, finding.victims), default=culprit)
    return any(
        saved < first < culprit < backward
        and call.reaches == facts.backwards[backward].reaches
        and not any(first < step < backward for step in facts.steps)
        for first, call in facts.backwards.items()
    )


def leaks(facts: Facts, findings: Sequence[Finding]) -> dict[Stack, set[int]]:
    """Map each backward that leaks gradient to the optimizers that it leaks into."""
    found: dict[Stack, set[int]] = {}
    if any(text for finding in findings for text in shared_gradients(finding)):
        return found  # where a loss reaches both networks, the rule cannot tell which way the leak goes
    for finding in findings:
        stack = stack_at(finding.culprit)
        if finding.rule == LEAK and stack in facts.backwards:
            found[stack] = _optimizers(facts, finding.optimizers["leaked_into"]) & facts.backwards[stack].reaches
    return found


def stale_leaks(facts: Facts, findings: Sequence[Finding]) -> dict[Stack, set[int]]:
    """Map each backward with a stale-graph finding to the optimizers that it leaks into just after their step."""
    found = {}
    for finding in findings:
        call = facts.backwards.get(stack_at(finding.culprit))
        if finding.rule == "stale-graph" and call is not None:
            stepped = _optimizers(facts, finding.optimizers.get("stepped")) & call.reaches
            meant_for = call.last_before - stepped
            # Without a backward of its own, the optimizer would be left with no gradient at all.
            if meant_for and any(
                other.reaches & stepped and not other.reaches & meant_for for other in facts.backwards.values()
            ):
                found[stack_at(finding.culprit)] = stepped
    return found


def _out_of_place(workspace: Workspace, facts: Facts, culprit: Site) -> Iterator[Edit]:
    """Yield edits that make the write out-of-place, on its own line or where its module got `inplace=True`."""
    for source, code in workspace.code_at(culprit.file, culprit.line):
        yield from inplace_edits.out_of_place(source, code)
        yield from inplace_edits.not_in_place(source, code)

    class_name = (culprit.module_class or "").rpartition(".")[2]
    stacks = facts.inplace_set_at.get(culprit.module or "", [])
    for depth in range(1, _CALLERS + 2):
        for line in dict.fromkeys(stack[-depth] for stack in stacks if len(stack) >= depth):
            for source, code in workspace.code_at(*line):
                yield from inplace_edits.not_in_place(source, code, class_name)


def _clones(workspace: Workspace, culprit: Stack) -> Iterator[Edit]:
    """Yield edits that clone a variable just before the write, or before one of the calls that lead to it."""
    for depth, line in enumerate(culprit[::-1][:_CALLERS]):
        for source, code in workspace.code_at(*line):
            yield from inplace_edits.clone_before(source, code, is_culprit=depth == 0)
    raise NotTried("it has no out-of-place form, no `inplace` flag, and no variable that can be reassigned to a clone")


def shared_gradients(finding: Finding) -> Iterator[str]:
    """Yield an assumption for each optimizer that keeps gradient from the loss of another, which stepped early."""
    stepped = {name for entry in finding.timeline if entry.role == "overwritten" for name in entry.optimizers}
    given: dict[str, str] = {}
    for entry in finding.timeline:
        if entry.role == "needed":
            for name in filter(given.get, entry.optimizers):
                yield f"{name} is meant to learn from {given[name]} too (if not, clear {name} after it)"
            return
        if entry.kind == "backward" and entry.site and stepped.intersection(entry.optimizers):
            given.update(dict.fromkeys(entry.optimizers, f"the backward at {location(entry.site)}"))
        elif entry.kind in ("clear", "step"):
            given = {name: loss for name, loss in given.items() if name not in entry.optimizers}


def _optimizers(facts: Facts, name: str | None) -> set[int]:
    return {number for number, known in facts.optimizers.items() if known == name}
