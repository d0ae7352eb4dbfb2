"""Keeps a trial from changing the user's files, and from using the network.

This guards against what ordinary programs do. It is no defence against one that tries to get out.
"""

from __future__ import annotations

import os
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator

from gradsafe_plugins.fix.containment.project_copy import ProjectCopy, remove

if sys.platform == "linux":
    from gradsafe_plugins.fix.containment import kernel, landlock, namespaces

NAMESPACES, LANDLOCK, NOTHING = "namespaces", "Landlock", "nothing"

# Hugging Face's libraries take locks in their caches, even to read.
_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE")


@dataclass(frozen=True)
class Containment:
    """What contains a trial, and what the trial may do. All paths are real ones."""

    way: str
    folders: tuple[str, ...]  # and single files, whose changes are thrown away
    scratch: tuple[str, ...] = ()  # those of them that the user named
    allows_network: bool = False

    def strongest(self) -> Containment:
        ways = (replace(self, way=way) for way in (NAMESPACES, LANDLOCK))
        return next((containment for containment in ways if containment.works()), replace(self, way=NOTHING))

    @property
    def is_offline(self) -> bool:
        return self.way != NOTHING and not self.allows_network

    def works(self) -> bool:
        """Try it in a child process, since a kernel's version does not tell what a container or a policy forbids."""
        if sys.platform != "linux":
            return False
        if self.way == LANDLOCK and any(folder.startswith("/dev/shm") for folder in self.folders):
            return False  # Landlock must leave that writable
        probe = self if self.way == NAMESPACES else Containment(self.way, ())  # which copies nothing
        with tempfile.TemporaryDirectory(prefix="gradsafe-fix-") as home:
            return kernel.succeeds(lambda: probe.enter(os.path.join(os.path.realpath(home), "run")))

    @contextmanager
    def lending_vacant_folders(self) -> Iterator[None]:
        """A copy is no use to a program that spells out a folder's path. But a vacant one can be emptied again."""
        vacant = [Path(folder) for folder in self.scratch if self.way != NAMESPACES and _is_vacant(folder)]
        missing = {path for folder in vacant for path in (folder, *folder.parents) if not path.exists()}
        try:
            for folder in vacant:
                folder.mkdir(parents=True, exist_ok=True)
            yield
        finally:
            for path in [entry for folder in vacant for entry in folder.glob("*")]:
                remove(str(path))
            for path in sorted(missing, reverse=True):
                with suppress(OSError):
                    path.rmdir()

    def enter(self, run: str) -> ProjectCopy | None:
        """Contain this process for good. Its changes go to the new folder `run`, whose parent stays writable.

        It may return in a child process. A copy that it returns is to be used in place of the project.
        """
        os.mkdir(run)
        home = os.path.dirname(run)
        os.environ.setdefault("HF_HOME", os.path.expanduser(f"{os.getenv('XDG_CACHE_HOME', '~/.cache')}/huggingface"))
        caches = [os.path.realpath(os.environ[name]) for name in _HUB_CACHES if os.path.isdir(os.getenv(name, ""))]
        if self.is_offline:
            os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if self.way == NAMESPACES:
            folders = [*self.folders, *caches, os.path.realpath("/tmp"), os.path.realpath(tempfile.gettempdir())]
            namespaces.enter(home, run, set(map(existing_folder, folders)), self.is_offline)
            return None
        is_protected = self.way == LANDLOCK
        folders = [*self.folders, *(caches if is_protected and self.folders else ())]
        copy = ProjectCopy(run, folders, links_large_files=is_protected)
        copy.make()
        copy.redirect_environment()
        if is_protected:
            landlock.enter([home, *filter(_is_vacant, self.scratch)], self.is_offline)
        return copy


def existing_folder(path: str) -> str:
    """The path itself if it is a folder, or else the nearest above it."""
    return next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.isdir(folder))


def _is_vacant(path: str) -> bool:
    """Whether nothing could be lost there."""
    return not os.listdir(path) if os.path.isdir(path) else not os.path.lexists(path)
