"""Unified diffs that `git apply` takes, whatever the encoding and the line ends."""

from __future__ import annotations

import difflib
import io
import os
import re
from typing import Iterable, Mapping


def diff_root(paths: Iterable[str]) -> str:
    """The folder to apply the diff in: the working directory, unless a file lies outside it."""
    here = os.path.realpath(os.getcwd())
    folders = [os.path.dirname(path) for path in paths]
    if all((folder + os.sep).startswith(os.path.join(here, "")) for folder in folders):
        return here
    return os.path.commonpath(folders)


def unified_diff(files: Mapping[str, tuple[bytes, bytes]], root: str) -> bytes:
    """`files` maps each path to its contents before and after."""
    lines = []
    for path, (before, after) in sorted(files.items()):
        name = os.fsencode(os.path.relpath(path, root).replace(os.sep, "/"))
        # For git only LF ends a line, which is how BytesIO splits.
        old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, _label(b"a/" + name), _label(b"b/" + name)):
            lines.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(lines)


def _label(name: bytes) -> bytes:
    quoted = re.sub(rb'[\x00-\x1f"\\\x7f]', lambda match: b"\\%03o" % match[0][0], name)
    if quoted != name:
        return b'"' + quoted + b'"'
    return name + b"\t" if b" " in name else name
