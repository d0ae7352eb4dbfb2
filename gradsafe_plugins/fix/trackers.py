"""worker.py uses this module to switch off experiment trackers, so that they neither log a trial nor fail offline."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from concurrent.futures import Future
from typing import Any, Callable, ContextManager
from urllib.parse import urlsplit

from gradsafe_plugins._python.import_watch import after_imports
from gradsafe_plugins._python.replacements import Replacements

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
# These variables name a run or an address on a server, so they are removed from the environment.
_WITHHELD = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL")
_PUSHES = (
    *("create_repo", "delete_repo", "move_repo", "update_repo_settings", "update_repo_visibility"),
    *("create_commit", "preupload_lfs_files", "upload_file", "upload_folder", "upload_large_folder"),
    *("delete_file", "delete_files", "delete_folder", "super_squash_history"),
    *("create_branch", "delete_branch", "create_tag", "delete_tag", "create_pull_request"),
    *("create_bucket", "delete_bucket", "batch_bucket_files", "sync_bucket"),
)

Function = Callable[..., Any]

_pushed_to: set[str] = set()


def _set_environment() -> None:
    os.environ.update(_ENVIRONMENT)
    for name in _WITHHELD:
        os.environ.pop(name, None)


def switched_off(folder: str) -> ContextManager[None]:
    """Switch off each tracker when it is imported. Those that have no off switch get a store in `folder`."""
    _set_environment()
    os.environ["CLEARML_CACHE_DIR"] = folder
    local_store = functools.partial(_local_unless_contained, f"file://{folder}/mlruns")
    modules: dict[str, dict[str, Function]] = {  # each substitute gets the original as its first argument
        "wandb": {"init": _force(mode="disabled"), "login": _skipped},
        "mlflow.tracking._tracking_service.utils": {"_resolve_tracking_uri": local_store},
        "mlflow.tracking._model_registry.utils": {"_resolve_registry_uri": local_store},
        "mlflow.tracking.fluent": {"start_run": _force(run_id=None, experiment_id=None)},
        "comet_ml": {
            "Experiment.__init__": _force(disabled=True),
            "start": _force(online=False),
            **dict.fromkeys(["login", "init"], _skipped),
        },
        "neptune": {f"{kind}.__init__": _force(mode="debug", with_id=None) for kind in ("Run", "Model")},
        "neptune_scale": {"Run.__init__": _force(mode="disabled")},
        "clearml.backend_api.session.defs": {},  # only to reset CLEARML_OFFLINE_MODE just before it is read
        "clearml": {"Task.set_offline": _force(offline_mode=True), "Task.execute_remotely": _skipped},
        "clearml.utilities.check_updates": {"CheckPackageUpdates.check_new_package_available": _skipped},
        "aim.sdk.repo_utils": {"get_repo": _force(repo=folder)},
        "aim.sdk.repo": {"Repo.__init__": _force(path=folder, init=True)},
        "aim.sdk.run": {"Run.__init__": _force(run_hash=None)},
        "dvclive": {"Live.__init__": _force(save_dvc_exp=False)},
        "swanlab": {"init": _force(mode="disabled", resume=None, id=None), "login": _skipped},
        "huggingface_hub.hf_api": {owner + name: _pretend for owner in ("", "HfApi.") for name in _PUSHES},
        "huggingface_hub.repocard": {"hf_hub_download": _download_card},
        "trackio": {"init": _force(space_id=None, server_url=None, dataset_id=None, bucket_id=None, webhook_url=None)},
    }
    return after_imports((name, functools.partial(_apply, name, changes)) for name, changes in modules.items())


def _apply(module_name: str, changes: dict[str, Function]) -> None:
    module, replacements = sys.modules[module_name], Replacements()  # never restored, since the trial's process ends
    _set_environment()  # the program may have changed these variables since
    for path, substitute in changes.items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if owner is not None and hasattr(owner, name):
            is_class_method = inspect.isclass(owner) and inspect.ismethod(getattr(owner, name))
            replacements.wrap(owner, name, substitute)
            if is_class_method:  # the original is bound already
                replacements.replace(owner, name, staticmethod(getattr(owner, name)))


def _force(**forced: Any) -> Function:
    """Return a substitute that forces these arguments, as far as this release of the tracker has them."""

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        _set_environment()
        bound = inspect.signature(original).bind_partial(*args, **kwargs)
        bound.arguments.update({name: value for name, value in forced.items() if name in bound.signature.parameters})
        return original(*bound.args, **bound.kwargs)

    return call


def _skipped(*args: Any, **kwargs: Any) -> bool:
    return True  # a successful login returns True


def _local_unless_contained(store: str, resolve: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Use `store` in place of an MLflow server. A store in files or in SQLite stays, since it is contained anyway."""
    uri = resolve(*args, **kwargs)
    is_local = urlsplit(str(uri)).scheme in ("", "file", "sqlite") and not str(uri).startswith("databricks")
    return uri if is_local else store


class _Receipt(str):
    """This string stands in for the repository URL or the commit that huggingface_hub returns from a push."""

    oid = "0" * 40
    pr_url = pr_revision = pr_num = None
    repo_id = url = repo_url = commit_url = property(str)


def _pretend(push: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Let a push to the Hugging Face Hub seem to succeed, and send nothing."""
    receipt = _Receipt(kwargs.get("repo_id") or next((item for item in args if isinstance(item, str)), ""))
    _pushed_to.add(receipt)
    done: Future[str] = Future()
    done.set_result(receipt)
    return done if kwargs.get("run_as_future") else receipt


def _download_card(download: Function, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """Find no model card in a repository that we only pretended to create. A push asks for the card first."""
    if repo_id in _pushed_to:
        raise sys.modules["huggingface_hub.utils"].LocalEntryNotFoundError("gradsafe fix does not push")
    return download(repo_id, *args, **kwargs)
