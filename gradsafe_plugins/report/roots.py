"""Names for files that hold in another checkout of the same project."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gradsafe_plugins.report.phrases import is_cell

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")


def project_root(folder: str | os.PathLike[str] = ".") -> str | None:
    """The top of the repository around the folder; else the nearest with a pyproject.toml; else itself."""
    try:
        here = Path(os.path.abspath(folder))
    except OSError:
        return None
    marked = (it for mark in (".git", "pyproject.toml") for it in (here, *here.parents) if os.path.exists(it / mark))
    return str(next(marked, here))


def within(file: str, folder: str | None) -> str | None:
    """The file's path from that folder, with forward slashes. None if it is not inside."""
    path, start = _slashed(file), _slashed(folder or "").rstrip("/") + "/"
    return path[len(start) :] if folder and path.startswith(start) else None


def is_same_file(old: str, old_root: str | None, new: str, new_root: str | None) -> bool:
    """Whether a file of an earlier run, perhaps on another machine, is this one of a later run."""
    old, new = _slashed(old), _slashed(new)
    if old == new or (is_cell(old) and is_cell(new)):  # a cell has a new number at each run
        return True
    installed = [match[1] for match in map(_INSTALLED.fullmatch, (old, new)) if match]
    if len(installed) == 2:
        return installed[0] == installed[1]
    if installed:  # a package that is installed on one machine, and run from its source on the other
        return "/" in installed[0] and all(path.endswith(f"/{installed[0]}") for path in (old, new))
    name = within(new, new_root)
    return name is not None and name == (within(old, old_root) if old_root else _longest_end_in(new_root or "", old))


def _longest_end_in(root: str, file: str) -> str | None:
    """For a report that did not record its root."""
    parts = file.split("/")
    ends = ("/".join(parts[start:]) for start in range(1, len(parts)))
    return next((end for end in ends if os.path.isfile(os.path.join(root, end))), None)


def _slashed(path: str) -> str:
    return path.replace("\\", "/")
