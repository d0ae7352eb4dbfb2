"""The edits that might cure a finding, the most natural first."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

from gradsafe_plugins.fix import at_save, at_write, reorder, restrict
from gradsafe_plugins.fix.source import Edit, Workspace
from gradsafe_plugins.fix.trial import Facts, Stack, stack_of
from gradsafe_plugins.report.model import Finding, Site

LEAK, MUTATION = "gradient-leak", "saved-tensor-mutated"
EDITABLE_RULES = (LEAK, "step-before-backward", MUTATION)

_CALLERS = 3  # how many frames, from the innermost, are searched for a place to edit


def candidates(workspace: Workspace, facts: Facts, findings: Sequence[Finding]) -> Iterator[Edit]:
    """For one finding, or for all the leaks: the reference run has none, so they only match it when cured together."""
    finding = findings[0]
    if finding.rule == LEAK:
        yield from restrict.restrictions(workspace, facts.backwards, leaks(facts, findings))
    elif finding.rule == "step-before-backward":
        yield from _for_step(workspace, facts, finding)
    else:
        yield from _for_write(workspace, facts, finding)


def leaks(facts: Facts, findings: Sequence[Finding]) -> dict[Stack, set[int]]:
    """Each leaking backward, with the optimizers that it leaks into."""
    found: dict[Stack, set[int]] = {}
    for finding in findings:
        stack = _stack(finding.culprit)
        if finding.rule == LEAK and stack in facts.backwards:
            named = facts.optimizers.get(finding.optimizers["leaked_into"], set())
            found[stack] = named & facts.backwards[stack].reaches
    return found


def stale_leaks(facts: Facts, findings: Sequence[Finding]) -> dict[Stack, set[int]]:
    """Leaks into an optimizer that has just stepped and cleared. The checker stops those as a stale graph."""
    found = {}
    for finding in findings:
        call = facts.backwards.get(_stack(finding.culprit))
        if finding.rule == "stale-graph" and call is not None:
            stepped = facts.optimizers.get(finding.optimizers.get("stepped", ""), set()) & call.reaches
            meant_for = call.last_before - stepped
            # Without a backward of its own, the optimizer would be left with no gradient at all.
            if meant_for and any(
                other.reaches & stepped and not other.reaches & meant_for for other in facts.backwards.values()
            ):
                found[_stack(finding.culprit)] = stepped
    return found


def _for_step(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    culprit, backward = _stack(finding.culprit), _stack(finding.backward)
    yield from reorder.move_step(workspace, facts, culprit, backward)
    if culprit in facts.steps and backward in facts.backwards and facts.backwards[backward].accumulates:
        # The backward may need the stepped weights only for gradients that nobody uses.
        yield from restrict.restrictions(workspace, facts.backwards, {backward: facts.steps[culprit]})
        yield from reorder.gradient_first(workspace, facts, culprit, backward)
    # The user's code can clone a weight only where it names it, which it does not for torch's own layers.
    in_sight = [victim for victim in finding.victims if not (victim.module_class or "").startswith("torch.")]
    yield from _at_victims(workspace, facts, in_sight, set(), slice(-1, None))


def _for_write(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    culprit = finding.culprit
    written: set[str] = set()
    if culprit:
        here = list(workspace.code_at(culprit.file, culprit.line))
        written = {source.text(place) for source, code in here for place in at_write.written_places(source, code)}
        for source, code in here:
            yield from at_write.out_of_place(source, code)
            yield from at_write.not_in_place(source, code)
        # One call of a Sequential is the culprit for all its layers.
        yield from (replace(edit, partial=True) for edit in _at_constructor(workspace, facts, culprit))
        for source, code in here:
            if any("BatchNorm" in (victim.operation or "") for victim in finding.victims) and not written:
                yield from at_write.fresh_statistics(source, code, culprit.module or "")
            yield from at_write.clone_before(source, code)
    if not written:
        yield from _in_torchscript(workspace, facts)
    yield from _at_victims(workspace, facts, finding.victims, written, slice(-1, None))
    # Where the line of the save also runs for tensors that nothing overwrites, this copies the victim alone.
    callers = _stack(culprit)[-1 - _CALLERS : -1 if written else None]
    for source, code in (found for place in callers[::-1] for found in workspace.code_at(*place)):
        yield from at_write.clone_before_call(source, code)
    if culprit and (culprit.file, culprit.line) not in facts.used_writes:
        yield from reorder.move_write(workspace, _stack(culprit), _stack(finding.backward))
    yield from _at_victims(workspace, facts, finding.victims, written, slice(-_CALLERS, -1))


def _at_constructor(workspace: Workspace, facts: Facts, culprit: Site) -> Iterator[Edit]:
    class_name = (culprit.module_class or "").rpartition(".")[2]
    stacks = facts.inplace_set_at.get(culprit.module or "", [])
    for depth in range(1, _CALLERS + 2):
        for place in dict.fromkeys(stack[-depth] for stack in stacks if len(stack) >= depth):
            for source, code in workspace.code_at(*place):
                yield from at_write.not_in_place(source, code, class_name)
                yield from at_write.override_default(source, code, class_name)


def _in_torchscript(workspace: Workspace, facts: Facts) -> Iterator[Edit]:
    """A finding can only name the call of a scripted function, so every write inside one is a suspect."""
    for file, first, last in facts.scripted:
        inside = dict.fromkeys(found for line in range(first, last + 1) for found in workspace.code_at(file, line))
        for source, code in inside:
            yield from at_write.out_of_place(source, code)
            yield from at_write.not_in_place(source, code)
            yield from at_write.clone_before(source, code)


def _at_victims(
    workspace: Workspace, facts: Facts, victims: list[Site], written: set[str], frames: slice
) -> Iterator[Edit]:
    for victim in victims:
        for place in _stack(victim)[frames][::-1]:
            if place in facts.compiled:
                continue  # the compiler may drop the clone, or make it again in backward from the overwritten tensor
            for source, code in workspace.code_at(*place):
                yield from at_save.clone_saved(source, code, victim.operation or "", written)


def _stack(site: Site | None) -> Stack:
    return stack_of(site.stack or [site]) if site else ()
