"""This module turns edited files into a diff and back, whatever their encoding and line ends, and writes them.

`write_all` is the only code in `gradsafe fix` that changes the user's source, and only `--write` calls it.
"""

from __future__ import annotations

import codecs
import contextlib
import difflib
import io
import itertools
import os
import re
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import Dict, Iterable, Tuple

from gradsafe_plugins.report.roots import is_installed, project_root

Files = Dict[str, Tuple[bytes, bytes]]  # each real path, with its contents before and after an edit


def diff_root(paths: Iterable[str]) -> str:
    """Return the folder to apply the diff in, which is the working directory unless a file lies outside it."""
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
    """Read a diff, whether it has been applied already or not. Raise ValueError if it fits the files neither way."""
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
    """Have git apply the diff to copies of the files, and return their contents before and after."""
    with tempfile.TemporaryDirectory() as folder:

        def git_apply(*options: str) -> bytes:
            words = ["git", "-c", "core.autocrlf=false", "apply", "--recount", "--whitespace=nowarn", strip, *options]
            outside = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": os.path.dirname(os.path.realpath(folder))}
            return subprocess.run(words, input=diff, cwd=folder, env=outside, capture_output=True, check=True).stdout

        def contents(top: str) -> list[bytes]:
            paths = [Path(top, name) for name in names]
            return [_with_plain_line_ends(path.read_bytes()) if path.is_file() else b"" for path in paths]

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
    """Quote a file name for a diff's header, as git does."""
    quoted = re.sub(rb'[\x00-\x1f"\\\x7f]', lambda match: b"\\%03o" % match[0][0], name)
    if quoted != name:
        return b'"' + quoted + b'"'
    return name + b"\t" if b" " in name else name


class WriteError(Exception):
    """The edit was not written, and the message says why."""


def write_all(files: Files) -> None:
    """Replace each file atomically, and all of them or none. Each must still have its contents from before the edit."""
    temporaries: list[str] = []
    replaced: list[tuple[str, str]] = []
    try:
        for path, (before, _) in files.items():
            _check(path, before)
        # Backups are written beforehand too, so that undoing needs no space on the disk.
        staged = {path: [_stage(path, data, temporaries) for data in versions] for path, versions in files.items()}
        for path, (backup, edited) in staged.items():
            _check(path, files[path][0])
            replaced.append((path, backup))
            os.replace(edited, path)
    except BaseException as error:
        stranded = _undo(replaced, files, temporaries)
        if stranded:
            raise WriteError(f"writing failed ({error}), and so did undoing it: {stranded}") from error
        if isinstance(error, OSError):
            raise WriteError(f"cannot write {path}: {error.strerror}") from error
        raise
    finally:
        for temporary in temporaries:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _check(path: str, expected: bytes) -> None:
    if is_installed(path):
        raise WriteError(f"{path} belongs to an installed package; apply the diff to that package's source")
    if not os.path.isfile(path) or Path(path).read_bytes() != expected:
        raise WriteError(f"{path} changed while the edit was being checked")
    if not (os.access(path, os.W_OK) and os.stat(path).st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)):
        raise WriteError(f"{path} is read-only")


def _stage(path: str, data: bytes, temporaries: list[str]) -> str:
    """Write a temporary file beside `path`, with the same owner and mode, and return its name."""
    descriptor, temporary = tempfile.mkstemp(prefix=".gradsafe-", dir=os.path.dirname(path))
    temporaries.append(temporary)
    with os.fdopen(descriptor, "wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(descriptor)
    if hasattr(os, "chown"):
        status = os.stat(path)
        for owner in (-1, status.st_uid):  # only root may set the owner, but any member of the group may set that
            with contextlib.suppress(PermissionError):
                os.chown(temporary, owner, status.st_gid)
    shutil.copymode(path, temporary)
    return temporary


def _undo(replaced: list[tuple[str, str]], files: Files, temporaries: list[str]) -> str:
    """Put the originals back. If some cannot be, return a message that says where they are kept."""
    stranded = []
    for path, backup in replaced:
        try:
            if Path(path).read_bytes() == files[path][1]:
                os.replace(backup, path)
        except OSError:
            temporaries.remove(backup)
            stranded.append(f"the original of {path} is {backup}")
    return "; ".join(stranded)


def line_origins(before: bytes, after: bytes) -> dict[int, int]:
    """Map the number of each line that was kept, changed or moved to the number that it had before."""
    old, new = ([line.strip() for line in data.splitlines()] for data in (before, after))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    gone = {old[index]: index for tag, first, last, _, _ in blocks if tag != "equal" for index in range(first, last)}
    origins = {}
    for tag, first, last, start, stop in blocks:
        for index in range(start, stop):
            if tag != "equal" and new[index] in gone:
                origins[index + 1] = gone[new[index]] + 1
            elif first < last:
                origins[index + 1] = min(first + index - start, last - 1) + 1
    return origins
