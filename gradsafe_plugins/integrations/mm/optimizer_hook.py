"""SafeOptimizerHook: one of the stock optimizer hooks, with a checker around it."""

from __future__ import annotations

from typing import Any, Container

import mmcv
import mmcv.runner
from mmcv.runner import OptimizerHook

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import take_settings
from gradsafe_plugins.integrations.mm.lifecycle import RunWatcher

_VARIANTS = ("cumulative_iters", "loss_scale")
_STOCK_HOOKS = {
    (): "OptimizerHook",
    ("cumulative_iters",): "GradientCumulativeOptimizerHook",
    ("loss_scale",): "Fp16OptimizerHook",
    ("cumulative_iters", "loss_scale"): "GradientCumulativeFp16OptimizerHook",
}


class SafeOptimizerHook(RunWatcher, OptimizerHook):  # type: ignore[misc]
    """Replaces `OptimizerHook`. Takes its arguments and the keywords of `Settings`.

    With `cumulative_iters`, `loss_scale` or both it is also an instance of mmcv's hook for those, and takes that
    hook's arguments. Backward, clipping and step are inherited, so they are exactly mmcv's.
    """

    def __init__(self, grad_clip: Any = None, detect_anomalous_params: bool = False, **options: Any) -> None:
        self.checker = Checker(**take_settings(options))
        if detect_anomalous_params:  # not every stock hook knows this argument
            options["detect_anomalous_params"] = detect_anomalous_params
        # None is how a config switches off what its base config set.
        options = {name: value for name, value in options.items() if value is not None or name not in _VARIANTS}
        self.__class__ = _combine(type(self), _stock_hook_for(options))
        super().__init__(grad_clip=grad_clip, **options)

    def before_run(self, runner: Any) -> None:
        if hasattr(self, "loss_scaler") and runner.meta is None:
            runner.meta = {}  # mmcv keeps the scaler's state there, and fails on the runner's default of None
        super().before_run(runner)

    def before_train_iter(self, runner: Any) -> None:
        self.begin_iteration(runner)
        super().before_train_iter(runner)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find a combined class by its name.
        return _blank_hook, vars(type(self)).get("_parts", (type(self), OptimizerHook)), vars(self)


def init_as_safe(hook: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Initialise a blank instance of any optimizer hook, as a SafeOptimizerHook that keeps that hook's behaviour."""
    hook.checker = Checker(**take_settings(options))
    base = type(hook)
    if base is OptimizerHook:
        base = _stock_hook_for(options)
    elif base is getattr(mmcv.runner, "Fp16OptimizerHook", None):
        base = _stock_hook_for({"loss_scale", *options})
    hook.__class__ = _combine(SafeOptimizerHook, base)
    base.__init__(hook, *args, **options)


def _stock_hook_for(options: Container[str]) -> Any:
    wanted = tuple(option for option in _VARIANTS if option in options)
    name = _STOCK_HOOKS[wanted]
    if not hasattr(mmcv.runner, name):
        raise ValueError(
            f"SafeOptimizerHook takes {' and '.join(wanted)} only where mmcv has {name}, "
            f"and mmcv {mmcv.__version__} does not"
        )
    return getattr(mmcv.runner, name)


def _combine(safe: type, base: type) -> Any:
    if issubclass(safe, base):
        return safe
    return type(safe.__name__, (safe, base), {"__module__": safe.__module__, "_parts": (safe, base)})


def _blank_hook(safe: type, base: type) -> Any:
    return object.__new__(_combine(safe, base))
