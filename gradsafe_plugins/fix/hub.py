"""Pushes to the Hugging Face Hub seem to succeed, and send nothing."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from typing import Any, Callable

PUSHES = (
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
    repo_id = url = repo_url = commit_url = property(str)


def pretend(push: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    receipt = _Receipt(kwargs.get("repo_id") or next((item for item in args if isinstance(item, str)), ""))
    _pushed_to.add(receipt)
    done: Future[str] = Future()
    done.set_result(receipt)
    return done if kwargs.get("run_as_future") else receipt


def download_card(download: Callable[..., Any], repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """A push first fetches the model card from its repository, which we may only have pretended to create."""
    if repo_id in _pushed_to:
        raise sys.modules["huggingface_hub.utils"].LocalEntryNotFoundError("gradsafe fix does not push")
    return download(repo_id, *args, **kwargs)
