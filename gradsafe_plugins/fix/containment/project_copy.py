"""This module makes a throwaway copy of the project for a trial, on systems that cannot put an overlay on it."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Iterator

LARGE_FILE_BYTES = 8 * 10**6

# Files beyond the first limits are linked instead of copied, where that is safe. Where it is not, exceeding the _MAX
# limits is an error. All apply to each root folder.
_LINKING_BYTES, _LINKING_ENTRIES, _CROWDED_FOLDER = 200 * 10**6, 20_000, 2000
_MAX_BYTES, _MAX_ENTRIES = 2 * 10**9, 50_000
_COPY = "copy"
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}  # these names mark a Python environment, which is linked and not copied
# This matches a path that stands alone, in a list, after `=` or in a URL that names no host.
_ABSOLUTE_PATH = re.compile(r"(?<![^=:;/])(?<!:/)(/(?!/)|[A-Za-z]:[\\/](?!/))([^:;]|:[^/:])*")


class TooLargeError(Exception):
    """A folder cannot be copied within the limits."""


def real_paths_in(text: str, run: str) -> str:
    """Replace each path into the project's copy, which lies in the folder `run`, with the original path."""
    return text.replace(os.path.join(run, _COPY, ""), Path(run).anchor)


def remove(path: str) -> None:
    """Remove a file or a folder. An overlay, like some programs, leaves folders that their owner may not read."""
    with suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.unlink(path)
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)


class ProjectCopy:
    """A ProjectCopy mirrors `/project/x` as `RUN/copy/project/x`. Links to its neighbours keep `../data` working."""

    def __init__(self, run: str, roots: Iterable[str], links_large_files: bool) -> None:
        self._run = Path(run)
        self._anchor = Path(self._run.anchor)
        self._roots = set(map(Path, roots)) - {self._anchor}
        self._above_roots = {parent for root in self._roots for parent in root.parents} - {self._anchor}
        self._links_large_files = links_large_files  # a link is safe only if the kernel refuses writes through it

    def path_of(self, real: str | Path) -> str:
        return str(Path(self._run, _COPY, Path(real).relative_to(self._anchor)))

    def redirected(self, text: str) -> str:
        """Make the paths in an argument such as `--out=/project/runs`, or in a variable's value, lead into the copy."""

        def redirect(path: re.Match[str]) -> str:
            real = Path(os.path.realpath(path[0]))
            is_copied = real in self._above_roots or self._roots.intersection([real, *real.parents])
            return self.path_of(real) + os.sep * path[0].endswith(os.sep) if is_copied else path[0]

        return _ABSOLUTE_PATH.sub(redirect, text)

    def redirect_environment(self) -> None:
        os.environ.update({name: self.redirected(value) for name, value in os.environ.items() if name != "PATH"})
        sys.path[:] = map(self.redirected, sys.path)
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._run)

    def make(self) -> None:
        roots = filter(os.path.exists, self._roots)
        copied = {self._anchor, *(path for root in roots for path in (*root.parents, *self._worth_copying(root)))}
        for path in sorted(copied, reverse=True):  # entries first, since adding them changes their folder's mtime
            place = Path(self.path_of(path))
            (place if path.is_dir() else place.parent).mkdir(parents=True, exist_ok=True)
            if not path.is_dir():
                shutil.copy2(path, place)
                continue
            for entry in (path / name for name in _names_in(path) if path / name not in copied):
                with suppress(OSError):  # Windows may forbid links
                    target = self.redirected(os.readlink(entry)) if entry.is_symlink() else entry
                    (place / entry.name).symlink_to(target)
            os.utime(place, (path.stat().st_atime, path.stat().st_mtime))  # programs may resume by mtime

    def _worth_copying(self, root: Path) -> Iterator[Path]:
        """Yield the root, and the files and folders below it that are not to be linked, the shallowest first."""
        found, total = [root], 0
        for path in found:  # grows while it is read
            if os.path.islink(path) or not os.access(path, os.R_OK) or not (path.is_file() or path.is_dir()):
                continue
            names, size = _names_in(path), path.stat().st_size * path.is_file()
            is_large = size > LARGE_FILE_BYTES or len(names) > _CROWDED_FOLDER
            is_late = total + size > _LINKING_BYTES or len(found) > _LINKING_ENTRIES
            is_foreign = path == self._run.parent or _ENVIRONMENTS.intersection(names)
            if path != root and (is_foreign or (self._links_large_files and (is_large or is_late))):
                continue
            total += size
            found += [path / name for name in names]
            if not self._links_large_files and (total > _MAX_BYTES or len(found) > _MAX_ENTRIES):
                raise TooLargeError(
                    f"{root} holds more than {_MAX_BYTES // 10**9} GB or {_MAX_ENTRIES:,} files, which is too much to "
                    "copy for each run. Move the data elsewhere, and leave a symbolic link in its place"
                )
            yield path


def _names_in(path: Path) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(path))
    return []
