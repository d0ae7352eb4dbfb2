"""This package keeps a trial from changing the user's files or using the network, and says when that ended a run.

cli/fix.py chooses the strongest way that works, and worker.py enters it for each trial. It guards against what ordinary
programs do, and is no defence against one that tries to get out.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, NamedTuple

from gradsafe_plugins.fix.containment.project_copy import LARGE_FILE_BYTES, ProjectCopy, remove

if sys.platform == "linux":
    from gradsafe_plugins.fix.containment import kernel, landlock, namespaces

NAMESPACES, LANDLOCK, NOTHING = "namespaces", "Landlock", "nothing"

# Hugging Face's libraries write lock files to these caches even to read them, so a trial needs to write there.
_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE")
_WRITES = {NAMESPACES: "Read-only file system", LANDLOCK: "Permission denied"}  # the error of a refused write
_UNEXPLAINED_WRITES = "cannot be opened|readonly database|unable to open database file"  # errors that omit the cause
# An overlay cannot rename a folder from before the trial, nor change a file whose owner the namespace does not know.
_BEYOND_OVERLAYS = "Invalid cross-device link|Value too large for defined data type"
_CONNECTIONS = (
    "Network is unreachable|Connection refused|name resolution|Name or service not known|resolve host"
    "|(?i:could(n't| not) connect|failed to connect|offline ?mode)"
)
_PATH = re.compile(r"""['"‘`](/.*?)['"’`]|(?<![\w/])(/[^\s:'"]+)""")  # noqa: RUF001


@dataclass(frozen=True)
class Containment:
    """A Containment says how a trial is contained, and what the trial may do. Its paths have no symbolic links."""

    way: str  # NAMESPACES, LANDLOCK or NOTHING
    folders: tuple[str, ...]  # changes to these folders or single files are thrown away
    scratch: tuple[str, ...] = ()  # the subset of `folders` that the user named with --scratch
    allows_network: bool = False

    def strongest(self) -> Containment:
        ways = (replace(self, way=way) for way in (NAMESPACES, LANDLOCK))
        return next((containment for containment in ways if containment.works()), replace(self, way=NOTHING))

    @property
    def is_offline(self) -> bool:
        return self.way != NOTHING and not self.allows_network

    def works(self) -> bool:
        """Try the containment in a child, since a kernel's version does not tell what Docker or a policy forbids."""
        if sys.platform != "linux":
            return False
        if self.way == LANDLOCK and any(folder.startswith("/dev/shm") for folder in self.folders):
            return False  # the Landlock rules must leave /dev/shm writable
        probe = self if self.way == NAMESPACES else Containment(self.way, ())  # with no folders, nothing is copied
        with tempfile.TemporaryDirectory(prefix="gradsafe-fix-") as home:
            return kernel.succeeds(lambda: probe.enter(os.path.join(os.path.realpath(home), "run")))

    @contextmanager
    def emptying_scratch_folders(self) -> Iterator[None]:
        """Empty each `--scratch` folder that began empty after the block, so that a trial may write to it directly."""
        empty = [Path(folder) for folder in self.scratch if self.way != NAMESPACES and _is_empty(folder)]
        missing = {path for folder in empty for path in (folder, *folder.parents) if not path.exists()}
        try:
            for folder in empty:
                folder.mkdir(parents=True, exist_ok=True)
            yield
        finally:
            for path in [entry for folder in empty for entry in folder.glob("*")]:
                remove(str(path))
            for path in sorted(missing, reverse=True):
                with suppress(OSError):
                    path.rmdir()

    def enter(self, run: str) -> ProjectCopy | None:
        """Contain this process for good. Its changes go to the new folder `run`, whose parent stays writable.

        The call may fork and return only in the child. If it returns a ProjectCopy, the trial must run in that copy.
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
            landlock.enter([home, *filter(_is_empty, self.scratch)], self.is_offline)
        return copy


def existing_folder(path: str) -> str:
    """Return the path itself if it is a folder, or else the nearest folder above it."""
    return next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.isdir(folder))


def _is_empty(path: str) -> bool:
    """Return whether the path is missing or an empty folder, so that nothing could be lost there."""
    return not os.listdir(path) if os.path.isdir(path) else not os.path.lexists(path)


class Refusal(NamedTuple):
    """A Refusal tells the user what the containment kept a run from doing."""

    message: str
    retry_with: Containment | None = None  # a containment that is as safe, under which the run may get further


def paths_and_addresses_in(error: BaseException | None) -> Iterator[str]:
    """Yield the addresses and real paths that an error may concern. `torch.save` and sockets do not name them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        variables = frames[-1].f_locals if len(frames) > 1 else {}  # a lone frame is the script's, not a library's
        if "host" in variables and "port" in variables:
            yield f"{variables['host']}:{variables['port']}"
        for value in (getattr(error, "filename2", None), getattr(error, "filename", None), *variables.values()):
            with suppress(TypeError, ValueError, OSError):
                if issubclass(type(value), (str, Path)) and (os.sep in str(value) or os.path.lexists(str(value))):
                    yield os.path.realpath(str(value))
        error = error.__cause__ or error.__context__


def refusal_in(output: str, error_names: list[str], containment: Containment) -> Refusal | None:
    """Return the refusal that explains the last output of a failed run, if there is one."""
    for line in map(str.strip, reversed(output.splitlines())):
        if containment.is_offline and re.search(_CONNECTIONS, line):
            address = next((f" to {name}" for name in error_names if not os.path.isabs(name)), "")
            return Refusal(f"A connection{address} was refused ({line[:200]}). --allow-network allows it")
        if containment.way == NAMESPACES and re.search(_BEYOND_OVERLAYS, line):
            in_copy = replace(containment, way=LANDLOCK)
            return Refusal(
                f"The overlay file system that protects your files cannot do this ({line[:200]})",
                in_copy if in_copy.works() else None,
            )
        if containment.way in _WRITES and re.search(f"{_WRITES[containment.way]}|{_UNEXPLAINED_WRITES}", line):
            paths = [os.path.realpath(quoted or bare) for quoted, bare in _PATH.findall(line)]
            known = [name for name in error_names if os.path.isabs(name)]
            # Without quotes, the line does not show where a path with a space ends.
            spaced = [path for path in known if " " in path and path in line]
            return _refused_write(line, [*spaced, *paths, *known], containment)
    return None


def _refused_write(line: str, paths: list[str], containment: Containment) -> Refusal:
    """Explain a refused write, and offer a retry that also throws away the changes to its folder."""
    for path in paths:
        path = os.path.dirname(path) if path in containment.folders else path  # removing it changes its parent
        is_linked = containment.way == LANDLOCK and os.path.isfile(path) and os.path.getsize(path) > LARGE_FILE_BYTES
        place = path if is_linked else existing_folder(path)
        if place not in containment.folders:
            wider = replace(containment, folders=(*containment.folders, place))
            return Refusal(f"A write to {path} was refused. --scratch {place} allows it, and throws it away", wider)
    write = f"A write to {paths[0]}" if paths else "A write"
    advice = "--scratch DIR allows writes to a folder, and throws them away"
    if containment.way == LANDLOCK:
        advice += (
            ". Under Landlock the program must get the folder's path from an argument, an environment variable or "
            "a relative path, unless the folder is new or empty"
        )
    return Refusal(f"{write} was refused ({line[:200]}). {advice}")
