"""Switches off experiment trackers, each by its own means, whatever the program asks of them."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any, Callable, ContextManager, Dict
from urllib.parse import urlsplit

from gradsafe_plugins.fix import hub
from gradsafe_plugins.import_watch import after_imports

_ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "DVCLIVE_TEST": "1",
    "DVC_STUDIO_OFFLINE": "1",
    "SWANLAB_MODE": "disabled",
}
# They name something on a server.
_WITHHELD = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL")

Function = Callable[..., Any]
Changes = Dict[str, Callable[[Function], Function]]  # name in a module -> how to wrap what has that name


def _set_environment() -> None:
    os.environ.update(_ENVIRONMENT)
    for name in _WITHHELD:
        os.environ.pop(name, None)


def switched_off(folder: str) -> ContextManager[None]:
    """Trackers that have no off switch get a store of their own in `folder`."""
    _set_environment()
    local_store = _local_unless_contained(f"file://{folder}/mlruns")
    modules: dict[str, Changes] = {
        "wandb": {"init": _given(mode="disabled"), "login": _succeeds},
        "mlflow.tracking._tracking_service.utils": {"_resolve_tracking_uri": local_store},
        "mlflow.tracking._model_registry.utils": {"_resolve_registry_uri": local_store},
        "mlflow.tracking.fluent": {"start_run": _given(run_id=None, experiment_id=None)},
        "comet_ml": {
            "Experiment.__init__": _given(disabled=True),
            "start": _given(online=False),
            **dict.fromkeys(["login", "init"], _skipped),
        },
        "neptune": {f"{kind}.__init__": _given(mode="debug", with_id=None) for kind in ("Run", "Model")},
        "neptune_scale": {"Run.__init__": _given(mode="disabled")},
        "clearml.backend_api.session.defs": {},  # its variable is read just after this is loaded
        "clearml": {"Task.set_offline": _given(offline_mode=True), "Task.execute_remotely": _skipped},
        "clearml.utilities.check_updates": {"CheckPackageUpdates.check_new_package_available": _skipped},
        "aim.sdk.repo_utils": {"get_repo": _given(repo=folder)},
        "aim.sdk.repo": {"Repo.__init__": _given(path=folder, init=True)},
        "aim.sdk.run": {"Run.__init__": _given(run_hash=None)},
        "dvclive": {"Live.__init__": _given(save_dvc_exp=False)},
        "swanlab": {"init": _given(mode="disabled", resume=None, id=None), "login": _succeeds},
        "trackio": {"init": _given(space_id=None, server_url=None, dataset_id=None, bucket_id=None, webhook_url=None)},
    }
    switches = [(name, functools.partial(_apply, name, changes)) for name, changes in modules.items()]
    return after_imports([*switches, *hub.SWITCHES])


def _apply(module_name: str, changes: Changes) -> None:
    module = sys.modules[module_name]
    _set_environment()  # the program may have set its own
    for path, wrap in changes.items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, name, None)
        if original is not None:
            replacement = functools.wraps(original)(wrap(original))
            setattr(
                owner, name, staticmethod(replacement) if class_name and hasattr(original, "__self__") else replacement
            )


def _given(**forced: Any) -> Callable[[Function], Function]:
    """These arguments take the place of the program's, as far as this release of the tracker has them."""

    def wrap(original: Function) -> Function:
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            _set_environment()
            bound = signature.bind_partial(*args, **kwargs)
            bound.arguments.update({name: value for name, value in forced.items() if name in signature.parameters})
            return original(*bound.args, **bound.kwargs)

        return call

    return wrap


def _skipped(original: Function) -> Function:
    return lambda *args, **kwargs: None


def _succeeds(original: Function) -> Function:
    return lambda *args, **kwargs: True


def _local_unless_contained(store: str) -> Callable[[Function], Function]:
    """An MLflow store in files or in SQLite is contained like any file, and can still be read."""

    def wrap(resolve: Function) -> Function:
        def resolve_locally(*args: Any, **kwargs: Any) -> Any:
            uri = resolve(*args, **kwargs)
            is_local = urlsplit(str(uri)).scheme in ("", "file", "sqlite") and not str(uri).startswith("databricks")
            return uri if is_local else store

        return resolve_locally

    return wrap
