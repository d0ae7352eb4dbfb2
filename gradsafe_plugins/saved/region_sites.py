"""Turns the nodes of a compiled graph into places in the user's program."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from types import CodeType

from torch import nn

from gradsafe_plugins._torch.dynamo import Compilation
from gradsafe_plugins._torch.graphs import GraphNode, GraphWrite, stack_of
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.source.places import Place, is_user_path


@dataclass(frozen=True, eq=False)
class Source:
    """The part of a place that lies inside a region. The rest depends on who calls it."""

    frames: list[tuple[CodeType, int]]
    module: weakref.ref[nn.Module] | None = None
    operation: str = ""

    def place(self, caller: Place) -> Place:
        return (self.frames + caller[0])[:MAX_STACK], self.module

    def write(self, caller: Place) -> Write:
        return Write(self.operation, self.place(caller), compiled=True)


def source_of_node(node: GraphNode) -> Source:
    frames = [(_code(file, function), line) for file, line, function in stack_of(node) if is_user_path(file)]
    return Source(frames)


def source_of_write(write: GraphWrite, compilation: Compilation) -> Source:
    module = compilation.module_of(write.node)
    operation = "data" if write.rebinds else write.operation
    return Source(source_of_node(write.node).frames, None if module is None else weakref.ref(module), operation)


def outside(code: CodeType, place: Place) -> Place:
    """Drop the compiled frame. Its line is where the graph is called, and the graph's nodes know better."""
    frames = place[0]
    is_compiled = bool(frames) and frames[0][0].co_filename == code.co_filename and frames[0][0].co_name == code.co_name
    return frames[is_compiled:], place[1]


@functools.lru_cache(maxsize=4096)
def _code(file: str, function: str) -> CodeType:
    return compile("", file, "exec").replace(co_name=function)
