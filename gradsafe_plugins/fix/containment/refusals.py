"""Recognises a run that ended because it was contained, and says what would let it go on."""

from __future__ import annotations

import os
import re
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Iterator, NamedTuple

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, Containment, existing_folder
from gradsafe_plugins.fix.containment.project_copy import LARGE_FILE_BYTES

_WRITES = {NAMESPACES: "Read-only file system", LANDLOCK: "Permission denied"}
_UNEXPLAINED_WRITES = "cannot be opened|readonly database|unable to open database file"
# An overlay cannot rename an old folder, nor change a file of a user or group that the namespace does not know.
_BEYOND_OVERLAYS = "Invalid cross-device link|Value too large for defined data type"
_CONNECTIONS = (
    "Network is unreachable|Connection refused|name resolution|Name or service not known|resolve host"
    "|(?i:could(n't| not) connect|failed to connect|offline ?mode)"
)
_PATH = re.compile(r"""['"‘`](/.*?)['"’`]|(?<![\w/])(/[^\s:'"]+)""")  # noqa: RUF001


class Refusal(NamedTuple):
    """What a run was refused."""

    message: str
    remedy: Containment | None = None  # under which it may get further, with no more risk


def subjects_of(error: BaseException | None) -> Iterator[str]:
    """The addresses and real paths that an error may concern. `torch.save` and sockets do not name them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        variables = frames[-1].f_locals if len(frames) > 1 else {}  # those of a library, not of the script
        if "host" in variables and "port" in variables:
            yield f"{variables['host']}:{variables['port']}"
        for value in (getattr(error, "filename2", None), getattr(error, "filename", None), *variables.values()):
            with suppress(TypeError, ValueError, OSError):
                if issubclass(type(value), (str, Path)) and (os.sep in str(value) or os.path.lexists(str(value))):
                    yield os.path.realpath(str(value))
        error = error.__cause__ or error.__context__


def refusal_in(output: str, subjects: list[str], containment: Containment) -> Refusal | None:
    """`output` is the end of what a failed run printed."""
    for line in map(str.strip, reversed(output.splitlines())):
        if containment.is_offline and re.search(_CONNECTIONS, line):
            address = next((f" to {subject}" for subject in subjects if not os.path.isabs(subject)), "")
            return Refusal(f"A connection{address} was refused ({line[:200]}). --allow-network allows it")
        if containment.way == NAMESPACES and re.search(_BEYOND_OVERLAYS, line):
            in_copy = replace(containment, way=LANDLOCK)
            return Refusal(f"An overlay cannot do this ({line[:200]})", in_copy if in_copy.works() else None)
        if containment.way in _WRITES and re.search(f"{_WRITES[containment.way]}|{_UNEXPLAINED_WRITES}", line):
            paths = [os.path.realpath(quoted or bare) for quoted, bare in _PATH.findall(line)]
            known = [subject for subject in subjects if os.path.isabs(subject)]
            # Without quotes, the line does not show where a path with a space ends.
            spaced = [path for path in known if " " in path and path in line]
            return _refused_write(line, [*spaced, *paths, *known], containment)
    return None


def _refused_write(line: str, paths: list[str], containment: Containment) -> Refusal:
    for path in paths:
        path = os.path.dirname(path) if path in containment.folders else path  # to remove it is to change its parent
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
