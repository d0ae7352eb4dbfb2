"""Edits that keep a backward's gradient away from an optimizer."""

from __future__ import annotations

from functools import partial
from typing import Iterator, Mapping

import libcst as cst

from gradsafe_plugins.fix import syntax
from gradsafe_plugins.fix.source import Change, Edit, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import BackwardCall, Expressions, Stack

_ONLY_THESE = "this loss is meant to train only the listed parameters, also later in the run"


def restrictions(
    workspace: Workspace, calls: Mapping[Stack, BackwardCall], excluded: Mapping[Stack, set[int]]
) -> Iterator[Edit]:
    """Each edit covers every backward in `excluded`."""
    if not all(stack in calls and calls[stack].accumulates for stack in excluded):
        raise NotTried("the gradient comes from `torch.autograd.grad`")
    choices = {
        stack[-1:]: [
            edit
            for source, code in _backward_statements(workspace, stack)
            for edit in _for_one_backward(source, code, calls[stack], optimizers)
        ]
        for stack, optimizers in excluded.items()
    }
    if choices and all(choices.values()):
        for rank in range(max(map(len, choices.values()))):
            chosen = [edits[min(rank, len(edits) - 1)] for edits in choices.values()]
            summary = ", ".join(dict.fromkeys(edit.summary for edit in chosen))
            assumptions = tuple(text for edit in chosen for text in edit.assumptions)
            yield Edit(summary, [change for edit in chosen for change in edit.changes], assumptions)
    raise NotTried("the backward has `inputs=` already, or no variable there names the parameters that it is meant for")


def parameter_lists(call: BackwardCall, excluded: set[int]) -> list[str]:
    """Expressions for the parameters that a backward is meant for, the likeliest first."""
    lists = []
    for optimizers in (call.last_before - excluded, call.reaches - excluded):
        parts = [_parameters(call.names.get(number, Expressions())) for number in sorted(optimizers)]
        if optimizers and all(parts):
            items = (part[len("list(") : -1] if part.startswith("list(") else part for part in parts)
            lists.append(parts[0] if len(parts) == 1 else f"[{', '.join('*' + item for item in items)}]")
    return list(dict.fromkeys(lists))


def _backward_statements(workspace: Workspace, stack: Stack) -> list[tuple[Source, cst.CSTNode]]:
    """A line may hold several statements, and a framework may call backward under another name."""
    found = list(workspace.code_at(*stack[-1])) if stack else []
    return [it for it in found if any("backward" in name for name in syntax.names_in(it[1]))] or found


def _for_one_backward(source: Source, code: cst.CSTNode, call: BackwardCall, excluded: set[int]) -> list[Edit]:
    edits = [
        Edit("pass inputs= to the backward", [Change(source, invoked, add)], (_ONLY_THESE,))
        for invoked in syntax.find(code, cst.Call)
        if "backward" in syntax.called_name(invoked) and not syntax.keyword(invoked, "inputs")
        for add in (partial(syntax.with_keyword, name="inputs", value=it) for it in parameter_lists(call, excluded))
    ]

    # Reentrant checkpoints refuse inputs=, and the parameters that the backward is meant for may have no name here.
    shielded = [call.names.get(number, Expressions()) for number in sorted(excluded)]
    if shielded and all(names.module and not names.has_frozen for names in shielded):
        before, after = ("".join(f"{n.module}.requires_grad_({flag})\n" for n in shielded) for flag in (False, True))
        change = syntax.surround(source, code, before, after)
        if change:
            frozen = " and ".join(f"`{names.module}`" for names in shielded)
            assumption = f"this loss is not meant to train {frozen}, of which you never freeze a part"
            edits.append(Edit("freeze the other network during the backward", [change], (assumption,)))
    return edits


def _parameters(names: Expressions) -> str:
    """`inputs=` refuses frozen parameters."""
    if names.module:
        members = f"{names.module}.parameters()"
        return f"[p for p in {members} if p.requires_grad]" if names.has_frozen else f"list({members})"
    if names.optimizer:
        return f'[p for group in {names.optimizer}.param_groups for p in group["params"] if p.requires_grad]'
    return ""
