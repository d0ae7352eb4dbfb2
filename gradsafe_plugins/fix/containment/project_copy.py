"""A throwaway copy of some folders, for systems that cannot put an overlay on them."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Iterator

LARGE_FILE_BYTES = 8 * 10**6

# For each copied folder. Beyond these, the rest is linked where that is safe.
_LINKING_BYTES, _LINKING_ENTRIES, _CROWDED_FOLDER = 200 * 10**6, 20_000, 2000
_MAX_BYTES, _MAX_ENTRIES = 2 * 10**9, 50_000
_COPY = "copy"
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


class TooLargeError(Exception):
    """A folder cannot be copied within the limits."""


def real_paths_in(text: str, run: str) -> str:
    """Put real paths in the place of those that lead into the copy in the folder `run`."""
    return text.replace(os.path.join(run, _COPY, ""), Path(run).anchor)


class ProjectCopy:
    """A file's copy lies at its own absolute path below one folder. Links beside it keep `../data` working."""

    def __init__(self, run: str, roots: Iterable[str], links_large_files: bool) -> None:
        self._run = Path(run)
        self._anchor = Path(self._run.anchor)
        self._roots = set(map(Path, roots)) - {self._anchor}
        self._links_large_files = links_large_files  # a link is safe only if the kernel refuses writes through it

    def path_of(self, real: str | Path) -> str:
        return str(Path(self._run, _COPY, Path(real).relative_to(self._anchor)))

    def redirected(self, word: str) -> str:
        """An argument such as `--out=/project/runs`, with a path that leads into the copy."""
        option, equals, path = ("", "", word) if os.path.isabs(word) else word.partition("=")
        real = Path(os.path.realpath(path)) if os.path.isabs(path) else None
        if real is None or self._roots.isdisjoint([real, *real.parents]):
            return word
        return option + equals + self.path_of(real) + os.sep * path.endswith(os.sep)

    def redirect_environment(self) -> None:
        for name in os.environ.keys() - {"PATH"}:
            os.environ[name] = os.pathsep.join(map(self.redirected, os.environ[name].split(os.pathsep)))
        sys.path[:] = map(self.redirected, sys.path)
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._run)

    def make(self) -> None:
        for path, action in list(self._plan()):  # so that a folder is refused before any of it is copied
            place = self.path_of(path)
            if action == "enter":
                os.makedirs(place)
            elif action == "copy":
                shutil.copy2(path, place)
            else:
                with suppress(OSError):  # Windows may forbid links
                    os.symlink(self.redirected(os.readlink(path)) if path.is_symlink() else path, place)

    def _plan(self) -> Iterator[tuple[Path, str]]:
        """Each path with "enter", "copy" or "link", the shallowest first."""
        needed = {path for root in self._roots for path in (root, *root.parents) if os.path.exists(path)}
        sizes: Counter[Path] = Counter()
        counts: Counter[Path] = Counter()
        pending: list[tuple[Path, Path | None]] = [(self._anchor, None)]
        for path, root in pending:  # grows while it is read
            root = path if path in self._roots else root
            status = names = None
            if path in needed or path == self._anchor or (root and path != self._run.parent):
                with suppress(OSError):
                    status = path.lstat()
                    names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else None
            is_file = status is not None and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
            size = status.st_size if status and is_file else 0
            if root and path not in needed:
                is_large = size > LARGE_FILE_BYTES or len(names or ()) > _CROWDED_FOLDER
                is_late = sizes[root] + size > _LINKING_BYTES or counts[root] > _LINKING_ENTRIES
                if (self._links_large_files and (is_large or is_late)) or set(_ENVIRONMENTS) & set(names or ()):
                    is_file, names, size = False, None, 0
            if (
                root
                and not self._links_large_files
                and (sizes[root] + size > _MAX_BYTES or counts[root] > _MAX_ENTRIES)
            ):
                raise TooLargeError(
                    f"{root} holds more than {_MAX_BYTES // 10**9} GB or {_MAX_ENTRIES:,} files, which is too much to "
                    "copy for each run. Move the data elsewhere, and leave a symbolic link in its place"
                )
            if root:
                sizes[root] += size
                counts[root] += len(names or ())
            is_entered = names is not None or (path in needed and not is_file)
            yield path, "enter" if is_entered else "copy" if is_file else "link"
            if is_entered:
                children = {path / name for name in names or ()} | {it for it in needed - {path} if it.parent == path}
                pending += [(child, root) for child in sorted(children)]
