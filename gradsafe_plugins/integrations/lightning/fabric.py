"""Lightning's Fabric. It knows of a batch only where the program wraps it in `no_backward_sync`."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, ContextManager

from torch.nn import Module

from gradsafe_plugins.integrations.adapter import name_optimizers, original_model
from gradsafe_plugins.integrations.loop import LOOP, reads_framework


@dataclass
class _State:
    """What is known of one Fabric."""

    models: weakref.WeakSet[Module] = field(default_factory=weakref.WeakSet)
    unsynced_at: int | None = None  # the count of steps when the last batch began, if it put off its sync


_states: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()


def _state_of(fabric: Any) -> _State:
    if fabric not in _states:
        _states[fabric] = _State()
        LOOP.begin_run()
    return _states[fabric]


@reads_framework
def setup(prepared: Any, fabric: Any, *_: Any, **__: Any) -> None:
    state = _state_of(fabric)
    parts = prepared if isinstance(prepared, tuple) else (prepared,)
    for wrapper in parts:
        if isinstance(wrapper, Module):
            model = original_model(wrapper.module)
            state.models.add(model)
            LOOP.name_module(model, type(model).__name__)
    optimizers = [part.optimizer for part in parts if hasattr(part, "param_groups")]
    name_optimizers(LOOP, optimizers, list(state.models))


setup_module = setup_optimizers = setup


@reads_framework
def no_backward_sync(block: ContextManager[Any], fabric: Any, module: object, enabled: bool = True) -> Any:
    state = _state_of(fabric)

    def accumulating() -> bool:
        # A GAN also skips the sync of a gradient that it will throw away, but it steps before its next block.
        adds = state.unsynced_at == LOOP.steps
        state.unsynced_at = LOOP.steps if enabled else None
        return adds

    return LOOP.batch(block, accumulating)
