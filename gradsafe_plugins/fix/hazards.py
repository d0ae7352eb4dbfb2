"""Finds the programs in which copies for backward would do harm, or would hide another fault."""

from __future__ import annotations

import re
from typing import Iterator

import libcst as cst

from gradsafe_plugins.fix import at_write, syntax
from gradsafe_plugins.fix.source import Workspace
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.report.phrases import location

CHECKPOINTS = re.compile(rb"utils\.checkpoint|utils import .*checkpoint|(gradient|activation)_checkpoint")
FORBIDS_HOOKS = re.compile(rb"(torch(\.| import .*\b)|\.(?=\w+\.))(func|jit|export)\b|functorch|torchscript|fullgraph")


def shared_gradients(finding: Finding) -> Iterator[str]:
    """Yield an assumption for each other optimizer that keeps gradient from the loss of an early step."""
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


def backward_that_writes(workspace: Workspace, files: list[str]) -> str | None:
    """Return a file with a custom Function that updates what it has saved. A copy would take that update."""
    for source in filter(None, (workspace.source(it) for it in files if b"saved_tensors" in workspace.contents(it))):
        for function in syntax.find(source.module, cst.FunctionDef):
            saved = {"saved_tensors"}
            for code in (node for node in syntax.walk(function) if isinstance(node, cst.BaseSmallStatement)):
                if any(saved & syntax.names_in(place) for place in at_write.written_places(source, code)):
                    return source.path
                if isinstance(code, cst.Assign) and syntax.is_place(code.value) and saved & syntax.names_in(code.value):
                    saved.update(it.value for it in syntax.assigned_in(code) if isinstance(it, cst.Name))
    return None
