"""This module leads from a place inside an `nn.Module` to the line that called it, for the rules on DDP."""

from __future__ import annotations

import weakref

from torch import nn

from gradsafe_plugins._torch.modules import modules_in
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.places import Place, module_of


def call_of(module: nn.Module, places: list[Place]) -> Place | None:
    """Return the line that called a module, from the places inside it. If their stacks are too short, return one."""
    members = {id(member): member for member in modules_in(module)}
    codes = {code_of(getattr(member, "forward", None)) for member in members.values()}
    stacks = [place[0] for place in places if place[0] and id(module_of(place)) in members]
    for frames in stacks:
        outside = max((depth + 1 for depth, (code, _) in enumerate(frames) if code in codes), default=0)
        if frames[outside:]:
            return frames[outside:], weakref.ref(module)
    return (stacks[0], weakref.ref(module)) if stacks else None
