"""This module holds SafeOptimizerHook, which is one of mmcv's optimizer hooks with a checker around it.

mmcv 0.2 has no registry and calls `OptimizerHook(**optimizer_config)`. SOLO does the same with its own distributed and
fp16 hooks, and mmdet 2 with mmcv's fp16 hook. Those hooks must stay in charge, since SOLO's all-reduce is in them, so
`install` wraps their constructors.
"""

from __future__ import annotations

from typing import Any, Callable, Container

import mmcv
import mmcv.runner
from mmcv.runner import OptimizerHook

from gradsafe_plugins._python.heap import family
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.integrations.adapter import checker_from
from gradsafe_plugins.integrations.mm.hook import CheckingHook

_VARIANTS = ("cumulative_iters", "loss_scale")
_MMCV_HOOKS = {
    (): "OptimizerHook",
    ("cumulative_iters",): "GradientCumulativeOptimizerHook",
    ("loss_scale",): "Fp16OptimizerHook",
    ("cumulative_iters", "loss_scale"): "GradientCumulativeFp16OptimizerHook",
}

_installed: list[Replacements] = []  # holds the wrapped constructors between `install` and `uninstall`


class SafeOptimizerHook(CheckingHook, OptimizerHook):  # type: ignore[misc]
    """This drop-in for `OptimizerHook` checks the training. It inherits the backward, the clip and the step.

    Args:
        grad_clip: The arguments for `clip_grad_norm_`, or None.
        detect_anomalous_params: Whether mmcv lists the parameters that the loss does not depend on.
        **options: The keywords of `Checker`. With `cumulative_iters`, `loss_scale` or both, this is also an instance
            of mmcv's hook for those, and takes that hook's keywords.

    Example:
        >>> custom_imports = dict(imports=["gradsafe_plugins.mmcv_hooks"])
        >>> optimizer_config = dict(type="SafeOptimizerHook", grad_clip=dict(max_norm=35), check_iters=50)
    """

    def __init__(self, grad_clip: Any = None, detect_anomalous_params: bool = False, **options: Any) -> None:
        self.checker = checker_from(options)
        if detect_anomalous_params:  # not all of mmcv's optimizer hooks take this argument
            options["detect_anomalous_params"] = detect_anomalous_params
        # None is how a config switches off what its base config set.
        options = {name: value for name, value in options.items() if value is not None or name not in _VARIANTS}
        self.__class__ = _combine(type(self), _mmcv_hook_for(options))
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


def install() -> None:
    """Let the constructor of every optimizer hook, present or future, accept `type="SafeOptimizerHook"`.

    Without that argument they behave as before. Calling this again does nothing.

    Example:
        >>> install()
        >>> hook = Fp16OptimizerHook(type="SafeOptimizerHook", loss_scale=512.0)
    """
    if _installed:
        return
    wrappers = Replacements()
    _installed.append(wrappers)

    def wrap_constructor(hook_class: type) -> None:
        if "__init__" in vars(hook_class):
            wrappers.wrap(hook_class, "__init__", _initialize)

    def wrap_new_subclass(hook_class: Any, /, **kwargs: Any) -> None:
        super(OptimizerHook, hook_class).__init_subclass__(**kwargs)
        wrap_constructor(hook_class)

    wrappers.replace(OptimizerHook, "__init_subclass__", classmethod(wrap_new_subclass))
    for hook_class in set(family(OptimizerHook)):
        wrap_constructor(hook_class)


def uninstall() -> None:
    """Undo `install`. Hooks that are already built keep working."""
    while _installed:
        _installed.pop().restore()


def _initialize(original: Callable[..., None], hook: Any, /, *args: Any, **options: Any) -> None:
    """Wrap a hook's `__init__`. Given `type="SafeOptimizerHook"`, add that class to the hook's own."""
    wanted = options.get("type")
    is_wanted = getattr(wanted, "__name__", wanted) == "SafeOptimizerHook"
    if is_wanted:
        del options["type"]
    if not is_wanted or isinstance(hook, SafeOptimizerHook):
        original(hook, *args, **options)
        return
    hook.checker = checker_from(options)
    base = type(hook)
    if base is OptimizerHook:
        base = _mmcv_hook_for(options)
    elif base is getattr(mmcv.runner, "Fp16OptimizerHook", None):
        base = _mmcv_hook_for({"loss_scale", *options})
    hook.__class__ = _combine(SafeOptimizerHook, base)
    base.__init__(hook, *args, **options)


def _mmcv_hook_for(options: Container[str]) -> Any:
    wanted = tuple(option for option in _VARIANTS if option in options)
    name = _MMCV_HOOKS[wanted]
    if not hasattr(mmcv.runner, name):
        raise ValueError(
            f"SafeOptimizerHook takes {' and '.join(wanted)} only where mmcv has {name}, "
            f"and mmcv {mmcv.__version__} does not"
        )
    return getattr(mmcv.runner, name)


def _combine(safe: type, base: type) -> Any:
    """Return a class that derives from both `safe` and mmcv's hook class `base`."""
    if issubclass(safe, base):
        return safe
    return type(safe.__name__, (safe, base), {"__module__": safe.__module__, "_parts": (safe, base)})


def _blank_hook(safe: type, base: type) -> Any:
    return object.__new__(_combine(safe, base))
