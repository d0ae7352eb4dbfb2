"""Waits for the program to import a training framework, and then wraps the methods that show how its loop goes."""

from __future__ import annotations

import functools
import importlib
import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

from gradsafe_plugins._python.import_watch import Awaited, after_import, after_imports
from gradsafe_plugins._python.replacements import Replacements

_STRATEGY = ("on_train_start", "on_train_batch_start", "on_train_end", "teardown")
_FABRIC = ("setup", "setup_module", "setup_optimizers", "no_backward_sync")
_CLIP = "_clip_grad_norm_dtensor_aware"  # the only one that a compiled function may hold whole
_ACCELERATOR = ("prepare", "prepare_model", "prepare_optimizer", "accumulate", _CLIP)

# By the framework's module: its class, the methods, and our module in frameworks/ that has a function for each.
SEAMS = {
    "lightning.pytorch.strategies.strategy": ("Strategy", _STRATEGY, "lightning.driver"),
    "pytorch_lightning.strategies.strategy": ("Strategy", _STRATEGY, "lightning.driver"),
    "pytorch_lightning.plugins.training_type.training_type_plugin": (
        "TrainingTypePlugin",
        _STRATEGY,
        "lightning.driver",
    ),
    "lightning.fabric.fabric": ("Fabric", _FABRIC, "lightning.fabric"),
    "lightning_fabric.fabric": ("Fabric", _FABRIC, "lightning.fabric"),
    "accelerate.accelerator": ("Accelerator", _ACCELERATOR, "accelerate.driver"),
    "transformers.trainer_callback": ("CallbackHandler", ("call_event",), "transformers.driver"),
    "mmcv.runner.runner": ("Runner", ("call_hook",), "mm.driver"),
    "mmcv.runner.base_runner": ("BaseRunner", ("call_hook",), "mm.driver"),
    "mmengine.runner.runner": ("Runner", ("call_hook",), "mm.driver"),
    "mmengine.runner._flexible_runner": ("FlexibleRunner", ("call_hook",), "mm.driver"),
}

# By the framework's module: its class, and the methods that a batch cannot outlast. No event tells of their exceptions.
RUNS = {
    "pytorch_lightning.plugins.training_type.training_type_plugin": ("TrainingTypePlugin", ("start_training",)),
    "transformers.trainer": ("Trainer", ("train",)),
    "mmcv.runner.runner": ("Runner", ("run", "train")),
    "mmcv.runner.epoch_based_runner": ("EpochBasedRunner", ("run", "train")),
    "mmcv.runner.iter_based_runner": ("IterBasedRunner", ("run", "train")),
    "mmengine.runner.runner": ("Runner", ("train",)),
    "mmengine.runner._flexible_runner": ("FlexibleRunner", ("train",)),
}


@contextmanager
def attach_when_imported(is_checking: Callable[[], bool]) -> Iterator[None]:
    """Only classes change, so the program's trainer, its callbacks and its checkpoints hold nothing of ours."""
    replacements = Replacements()

    def attach(module: str, class_name: str, methods: tuple[str, ...], wrap: Callable[..., Any]) -> None:
        import inspect  # slow to load, and most processes of a job never get here

        owner = getattr(sys.modules[module], class_name, object)
        for name in methods:
            if name in vars(owner):
                wrapper = wrap(vars(owner)[name], name)
                wrapper.__signature__ = inspect.signature(wrapper)  # getfullargspec does not look through a wrapper
                replacements.replace(owner, name, wrapper)

    def with_handler(handlers: str, original: Callable[..., Any], name: str) -> Callable[..., Any]:
        compiler = getattr(sys.modules.get("torch"), "compiler", None) if name == _CLIP else None
        is_traced = getattr(compiler, "is_dynamo_compiling", lambda: False)

        @functools.lru_cache(maxsize=None)
        def handler() -> Any:
            return getattr(importlib.import_module(f"gradsafe_plugins.integrations.{handlers}"), name)

        @functools.wraps(original)
        def attached(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if not is_traced() and replacements.live and is_checking():
                replaced = handler()(result, self, *args, **kwargs)
                return result if replaced is None else replaced
            return result

        return attached

    def ending_marks(original: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                if replacements.live and is_checking():
                    from gradsafe_plugins.integrations.loop import LOOP

                    LOOP.end_marks()

        return run

    awaited: list[Awaited] = []
    for module, (owner, methods, handlers) in SEAMS.items():
        wrap = functools.partial(with_handler, handlers)
        awaited.append((module, functools.partial(attach, module, owner, methods, wrap)))
    for module, (owner, methods) in RUNS.items():
        awaited.append((module, functools.partial(attach, module, owner, methods, ending_marks)))

    with ExitStack() as undo:
        undo.callback(replacements.restore)
        undo.enter_context(install_when_imported())
        undo.enter_context(after_imports(awaited))
        yield


@contextmanager
def install_when_imported() -> Iterator[None]:
    """Let a config for mmcv 0.2, which has no hook registry, name SafeOptimizerHook without importing gradsafe."""
    with ExitStack() as undo:

        def install_if_old() -> None:
            runner = sys.modules["mmcv.runner"]
            if hasattr(runner, "OptimizerHook") and not hasattr(runner, "HOOKS"):
                from gradsafe_plugins.mmcv_hooks import install, uninstall

                install()
                undo.callback(uninstall)

        with after_import("mmcv.runner", install_if_old):
            yield
