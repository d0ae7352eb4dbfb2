"""Switches off experiment trackers, each by its own means, whatever the program asks of them."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any, Callable, ContextManager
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


def _set_environment() -> None:
    os.environ.update(_ENVIRONMENT)
    for name in _WITHHELD:
        os.environ.pop(name, None)


def switched_off(folder: str) -> ContextManager[None]:
    """Trackers that have no off switch get a store of their own in `folder`."""
    _set_environment()
    os.environ["CLEARML_CACHE_DIR"] = folder
    local_store = functools.partial(_local_unless_contained, f"file://{folder}/mlruns")
    modules: dict[str, dict[str, Function]] = {  # each substitute gets the original as its first argument
        "wandb": {"init": _given(mode="disabled"), "login": _skipped},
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
        "swanlab": {"init": _given(mode="disabled", resume=None, id=None), "login": _skipped},
        "huggingface_hub.hf_api": {owner + name: hub.pretend for owner in ("", "HfApi.") for name in hub.PUSHES},
        "huggingface_hub.repocard": {"hf_hub_download": hub.download_card},
        "trackio": {"init": _given(space_id=None, server_url=None, dataset_id=None, bucket_id=None, webhook_url=None)},
    }
    return after_imports((name, functools.partial(_apply, name, changes)) for name, changes in modules.items())


def _apply(module_name: str, changes: dict[str, Function]) -> None:
    module = sys.modules[module_name]
    _set_environment()  # the program may have set its own
    for path, substitute in changes.items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if hasattr(owner, name):
            _replace(owner, name, substitute)


def _replace(owner: Any, name: str, substitute: Function) -> None:
    original = getattr(owner, name)
    call = functools.wraps(original)(lambda *args, **kwargs: substitute(original, *args, **kwargs))
    setattr(owner, name, staticmethod(call) if inspect.isclass(owner) and inspect.ismethod(original) else call)


def _given(**forced: Any) -> Function:
    """These arguments take the place of the program's, as far as this release of the tracker has them."""

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        _set_environment()
        bound = inspect.signature(original).bind_partial(*args, **kwargs)
        bound.arguments.update({name: value for name, value in forced.items() if name in bound.signature.parameters})
        return original(*bound.args, **bound.kwargs)

    return call


def _skipped(*args: Any, **kwargs: Any) -> bool:
    return True  # as a login does that has succeeded


def _local_unless_contained(store: str, resolve: Function, /, *args: Any, **kwargs: Any) -> Any:
    """An MLflow store in files or in SQLite is contained like any file, and can still be read."""
    uri = resolve(*args, **kwargs)
    is_local = urlsplit(str(uri)).scheme in ("", "file", "sqlite") and not str(uri).startswith("databricks")
    return uri if is_local else store
