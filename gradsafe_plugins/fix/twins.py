"""Lines elsewhere in a project that are the same as a faulty one."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from gradsafe_plugins.fix.at_write import written_places
from gradsafe_plugins.fix.source import MAX_SOURCE_BYTES, Workspace
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.fix.trial import Line
from gradsafe_plugins.report.model import Site

MAX_ENTRIES = 50_000  # files and folders that are looked at, the shallowest first


class Twins(NamedTuple):
    """A line of code, and the other places where it stands."""

    text: str
    places: list[Line]


def twins_of(workspace: Workspace, culprits: Sequence[Site], root: str) -> list[Twins]:
    """For the culprits that overwrite a tensor in plain sight. Spacing and comments do not count."""
    workspace.edited = {}
    known = {(os.path.realpath(site.file), site.line) for site in culprits}
    writes = (site for site in culprits if any(written_places(*it) for it in workspace.code_at(site.file, site.line)))
    wanted = {_code(site.source.encode(errors="replace")): Twins(site.source.strip(), []) for site in writes}
    entries = itertools.islice(_entries(root), MAX_ENTRIES if wanted else 0)
    for path in sorted({os.path.realpath(entry.path) for entry in entries if entry.name.endswith(".py")}):
        for number, text in enumerate(_lines(Path(path)), 1):
            if _code(text) in wanted and (path, number) not in known:
                wanted[_code(text)].places.append((path, number))
    return [twins for twins in wanted.values() if twins.places]


def _code(line: bytes) -> bytes:
    return b"".join(line.partition(b"#")[0].split())


def _lines(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().splitlines() if path.is_file() and path.stat().st_size <= MAX_SOURCE_BYTES else []
    except OSError:
        return []


def _entries(root: str) -> Iterator[os.DirEntry[str]]:
    folders = [root]
    for folder in folders:  # grows while it is read
        try:
            with os.scandir(folder) as entries:
                # A folder of images must not use up the whole allowance.
                for entry in itertools.islice(entries, MAX_ENTRIES // 25):
                    yield entry
                    is_own = not entry.name.startswith(".") and not is_installed(entry.path)
                    if is_own and entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except OSError:
            continue
