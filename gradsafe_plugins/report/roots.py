"""This module names files from the top of their project, so that a report also holds in another checkout."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gradsafe_plugins.report.phrases import is_cell

ELSEWHERE = ".../"  # stands for the folder of a file that is outside the project

_MARKS = (".git", "pyproject.toml")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")  # a report may come from another system


def project_root(folder: str | os.PathLike[str] = ".") -> str | None:
    """Return the nearest folder at or above `folder` with .git, or else with pyproject.toml, or else `folder`."""
    try:
        here = Path(os.path.abspath(folder))
    except OSError:
        return None
    marked = (it for mark in _MARKS for it in (here, *here.parents) if os.path.exists(it / mark))
    return str(next(marked, here))


def is_project(folder: str) -> bool:
    """Return whether something in the folder shows that it is the top of a project."""
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS)


def is_absolute(file: str) -> bool:
    return bool(_ABSOLUTE.match(file))


def within(file: str, folder: str | None) -> str | None:
    """Return the file's path from that folder, with forward slashes, or None if the file is not inside it."""
    path, start = slashed(file), slashed(folder or "").rstrip("/") + "/"
    return path[len(start) :] if folder and path.startswith(start) else None


def in_package(file: str) -> str | None:
    """Return the file's path from its site-packages, or None if it is not installed."""
    match = _INSTALLED.fullmatch(slashed(file))
    return match[1] if match else None


def is_installed(file: str) -> bool:
    """Return whether the file belongs to an installed library, which its user will not edit."""
    return in_package(f"/{file}") is not None


def is_same_file(old: str, new: str, root: str | None) -> bool:
    """Return whether `old`, from a stored report, names the file `new` of a run in the project at `root`."""
    real = os.path.realpath(new) if is_absolute(new) else new  # the project may be reached through a link
    old, new = slashed(old), within(new, root) or within(real, root) or slashed(new)
    if old == new or (is_cell(old) and is_cell(new)):  # a cell has a new number at each run
        return True
    installed = list(filter(None, map(in_package, (old, new))))
    if len(installed) == 2:
        return installed[0] == installed[1]
    if installed:  # a package that is installed on one machine, and run from its source on the other
        return "/" in installed[0] and all(f"/{path}".endswith(f"/{installed[0]}") for path in (old, new))
    if old.startswith(ELSEWHERE):
        return is_absolute(new) and new.endswith(f"/{old[len(ELSEWHERE) :]}")
    # The project's root is found by `.git`, so it may lie deeper in a copy without one, such as a Docker image.
    is_end = old.endswith(f"/{new}") or new.endswith(f"/{old}")
    return is_end and longest_end_in(root or "", old) in (new, None)


def longest_end_in(root: str, file: str) -> str | None:
    """Return the longest trailing part of the path `file` that names an existing file below `root`."""
    parts = file.split("/")
    ends = ("/".join(parts[start:]) for start in range(is_absolute(file), len(parts)))
    return next((end for end in ends if os.path.isfile(os.path.join(root, end))), None)


def slashed(path: str) -> str:
    return path.replace("\\", "/")
