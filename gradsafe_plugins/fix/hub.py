"""Pushes to the Hugging Face Hub seem to succeed, and send nothing."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from typing import Any

_PUSHES = (
    *("create_repo", "delete_repo", "move_repo", "update_repo_settings", "update_repo_visibility"),
    *("create_commit", "preupload_lfs_files", "upload_file", "upload_folder", "upload_large_folder"),
    *("delete_file", "delete_files", "delete_folder", "super_squash_history"),
    *("create_branch", "delete_branch", "create_tag", "delete_tag", "create_pull_request"),
    *("create_bucket", "delete_bucket", "batch_bucket_files", "sync_bucket"),
)

_pushed_to: set[str] = set()


class _Receipt(str):
    """Passes for the address of a repository or of a commit."""

    oid = "0" * 40
    pr_url = pr_revision = pr_num = None

    def __getattr__(self, name: str) -> str:
        if name in ("repo_id", "url", "repo_url", "commit_url"):
            return self
        raise AttributeError(name)


def _push(api: Any, repo_id: str = "", *args: Any, run_as_future: bool = False, **kwargs: Any) -> Any:
    _pushed_to.add(repo_id)
    if not run_as_future:
        return _Receipt(repo_id)
    done: Future[str] = Future()
    done.set_result(_Receipt(repo_id))
    return done


def _switch_off_pushes() -> None:
    hf_api = sys.modules["huggingface_hub.hf_api"]
    for name in _PUSHES:
        if hasattr(hf_api.HfApi, name):
            setattr(hf_api.HfApi, name, _push)
            setattr(hf_api, name, getattr(hf_api.api, name))


def _skip_model_cards() -> None:
    """A push first fetches the card from its repository, which we may only have pretended to create."""
    repocard: Any = sys.modules["huggingface_hub.repocard"]
    download = repocard.hf_hub_download

    def download_card(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if repo_id in _pushed_to:
            raise sys.modules["huggingface_hub.utils"].LocalEntryNotFoundError("gradsafe fix does not push")
        return download(repo_id, *args, **kwargs)

    repocard.hf_hub_download = download_card


SWITCHES = [("huggingface_hub.hf_api", _switch_off_pushes), ("huggingface_hub.repocard", _skip_model_cards)]
