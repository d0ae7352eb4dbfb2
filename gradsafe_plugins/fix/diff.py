"""Writes and reads the unified diffs of `git apply`, whatever the encoding and the line ends."""

from __future__ import annotations

import codecs
import difflib
import io
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Dict, Iterable, Tuple

from gradsafe_plugins.report.roots import project_root

Files = Dict[str, Tuple[bytes, bytes]]  # real path -> contents before and after


def diff_root(paths: Iterable[str]) -> str:
    """The folder to apply the diff in: the working directory, unless a file lies outside it."""
    here = os.path.realpath(os.getcwd())
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    return here if (common + os.sep).startswith(os.path.join(here, "")) else common


def unified_diff(files: Files, root: str) -> bytes:
    lines = []
    for path, (before, after) in sorted(files.items()):
        name = os.fsencode(os.path.relpath(path, root).replace(os.sep, "/"))
        # For git only LF ends a line, which is how BytesIO splits.
        old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, _label(b"a/" + name), _label(b"b/" + name)):
            lines.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(lines)


def files_changed_by(diff: bytes) -> Files:
    """The files on the disk may be from before the diff or from after it. Raises ValueError if they are neither."""
    if diff.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell redirects
        diff = diff.decode("utf-16").encode()
    diff = _with_plain_line_ends(diff[len(codecs.BOM_UTF8) :] if diff.startswith(codecs.BOM_UTF8) else diff)
    diff = diff.replace(b"\n\\ No newline at end of file", b"").rstrip(b"\n") + b"\n"
    errors = []
    for root, strip, reverse in itertools.product([os.getcwd(), project_root() or "."], ["-p1", "-p0"], [False, True]):
        try:
            return _applied(diff, root, strip, reverse)
        except subprocess.CalledProcessError as error:
            errors.append(os.fsdecode(error.stderr).strip().replace("error: ", "").replace("\n", "; "))
    raise ValueError(f"it fits the files neither as an edit to make nor as one that has been made ({errors[0]})")


def _applied(diff: bytes, root: str, strip: str, reverse: bool) -> Files:
    """Has git apply it to copies."""
    with tempfile.TemporaryDirectory() as folder:

        def git_apply(*options: str) -> bytes:
            words = ["git", "-c", "core.autocrlf=false", "apply", "--recount", "--whitespace=nowarn", strip, *options]
            outside = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": os.path.dirname(os.path.realpath(folder))}
            return subprocess.run(words, input=diff, cwd=folder, env=outside, capture_output=True, check=True).stdout

        def contents(top: str) -> list[bytes]:
            return [
                _with_plain_line_ends(path.read_bytes()) if (path := Path(top, name)).is_file() else b""
                for name in names
            ]

        names = [os.fsdecode(row.split(b"\t", 2)[2]) for row in git_apply("--numstat", "-z").split(b"\0")[:-1]]
        if any(os.path.isabs(name) or ".." in Path(name).parts for name in names):
            raise subprocess.CalledProcessError(1, "git", stderr=b"it names a file outside the project")
        present = contents(root)
        for name, data in zip(names, present):
            if Path(root, name).is_file():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(data)
        git_apply(*["--reverse"] * reverse)
        versions = zip(contents(folder), present) if reverse else zip(present, contents(folder))
        return dict(zip((os.path.realpath(Path(root, name)) for name in names), versions))


def _with_plain_line_ends(data: bytes) -> bytes:
    return b"".join(line + b"\n" for line in data.splitlines())


def _label(name: bytes) -> bytes:
    quoted = re.sub(rb'[\x00-\x1f"\\\x7f]', lambda match: b"\\%03o" % match[0][0], name)
    if quoted != name:
        return b'"' + quoted + b'"'
    return name + b"\t" if b" " in name else name
