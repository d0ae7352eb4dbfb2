"""What the names in a line of the program stand for, found without running any of its code."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

from torch import nn

from gradsafe_plugins._torch.modules import children_of, own_state
from gradsafe_plugins.heap import locals_of, variable_names
from gradsafe_plugins.source.places import user_frames
from gradsafe_plugins.source.statements import statement_at


def look_up(frame: FrameType, name: str) -> Any:
    """A variable or a chain of attributes; None if there is none."""
    first, *attributes = name.split(".")
    is_local = first in variable_names(frame.f_code)
    value: Any = locals_of(frame).get(first, None if is_local else frame.f_globals.get(first))
    for attribute in attributes:
        if issubclass(type(value), nn.Module):
            value = {**own_state(value), **children_of(value)}.get(attribute)
        else:
            value = inspect.getattr_static(value, attribute, None)
    return value


def iterator_given_to(word: str) -> object | None:
    """One that the program's innermost running statement passes to a function with that word in its name."""
    frame = next(user_frames(), None)
    statement = None if frame is None else statement_at(frame.f_code.co_filename, frame.f_lineno)
    values = (look_up(frame, name) for name in statement.arguments_of(word)) if frame and statement else ()
    return next((value for value in values if hasattr(type(value), "__next__")), None)
