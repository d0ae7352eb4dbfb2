"""Lines elsewhere in a project that are the same as a faulty one, and that no proof covers since they did not run."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Collection, Iterator, NamedTuple

from gradsafe_plugins.fix.source import MAX_SOURCE_BYTES
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.fix.trial import Line

MAX_ENTRIES = 50_000  # files and folders that are looked at, the shallowest first


class Twins(NamedTuple):
    """A line of code, and the places where it stands without having run."""

    text: str
    places: list[Line]


def twins_of(texts: Collection[bytes], roots: Collection[str], executed: Collection[Line]) -> list[Twins]:
    """Spacing and comments do not count. `executed` holds real paths."""
    wanted = {_code(text): Twins(text.strip().decode(errors="replace"), []) for text in texts if _code(text)}
    entries = itertools.islice(_entries(roots), MAX_ENTRIES if wanted else 0)
    for path in sorted({os.path.realpath(entry.path) for entry in entries if entry.name.endswith(".py")}):
        for number, text in enumerate(_lines(Path(path)), 1):
            if _code(text) in wanted and (path, number) not in executed:
                wanted[_code(text)].places.append((path, number))
    return [twins for twins in wanted.values() if twins.places]


def _code(line: bytes) -> bytes:
    return b"".join(line.partition(b"#")[0].split())


def _lines(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().splitlines() if path.is_file() and path.stat().st_size <= MAX_SOURCE_BYTES else []
    except OSError:
        return []


def _entries(roots: Collection[str]) -> Iterator[os.DirEntry[str]]:
    folders = list(roots)
    for folder in folders:  # grows while it is read
        try:
            with os.scandir(folder) as entries:
                # A folder of images must not use up the whole allowance.
                for entry in itertools.islice(entries, MAX_ENTRIES // 25):
                    yield entry
                    is_own = not entry.name.startswith(".") and not is_installed(entry.path)
                    if is_own and entry.is_dir(follow_symlinks=False) and entry.path not in roots:
                        folders.append(entry.path)
        except OSError:
            continue
