"""`rm`, `cp` and their kin, done under the layer. Programs often tidy up and keep their best checkpoint with these."""

from __future__ import annotations

import errno
import glob
import os
import shutil
import sys
from getopt import GetoptError, gnu_getopt
from pathlib import Path
from typing import Callable, Container

from gradsafe_plugins.fix.scratch import real

_LONG = {"force": "f", "recursive": "r", "verbose": "v", "symbolic": "s", "archive": "a"}


def _rm(options: Container[str], path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path) and ("r" in options or "R" in options):
        if os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            raise real.error(errno.EINVAL)
        shutil.rmtree(path)
    elif os.path.lexists(path) or "f" not in options:
        os.unlink(path)


def _mkdir(options: Container[str], path: str) -> None:
    Path(path).mkdir(parents="p" in options, exist_ok="p" in options)


def _cp(options: Container[str], source: str, target: str) -> None:
    if not any(letter in options for letter in "rRa"):
        shutil.copy(source, target)
    elif os.path.isdir(source) and (source.endswith("/") or not os.path.islink(source)):
        parent, name = os.path.split(os.path.realpath(target))

        def itself(folder: str, names: list[str]) -> list[str]:  # as in `cp -r . run/code`
            return [name] if os.path.realpath(folder) == parent else []

        shutil.copytree(source, target, symlinks=True, ignore=itself, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _mv(options: Container[str], source: str, target: str) -> None:
    (os.replace if os.path.isdir(target) else shutil.move)(source, target)


def _ln(options: Container[str], source: str, target: str) -> None:
    if "f" in options and os.path.lexists(target):
        os.unlink(target)
    if "r" in options:
        source = os.path.relpath(source, os.path.dirname(target) or ".")
    (os.symlink if "s" in options else os.link)(source, target)


# The options that each takes, and what it does for one path.
COMMANDS: dict[str, tuple[str, Callable[..., None]]] = {
    "rm": ("frRv", _rm),
    "rmdir": ("v", lambda options, path: os.rmdir(path)),
    "mkdir": ("pvm:", _mkdir),
    "touch": ("", lambda options, path: Path(path).touch()),
    "cp": ("afprRTuv", _cp),
    "mv": ("fTv", _mv),
    "ln": ("fnrsTv", _ln),
}


def run(name: str, *words: str) -> int:
    """Returns the exit status."""
    letters, act = COMMANDS[name]
    long = {f"--{word}": letter for word, letter in _LONG.items() if letter in letters}
    long.update({"--parents": "p"} if name == "mkdir" else {})
    try:
        given, paths = gnu_getopt(words, letters, [word[2:] for word in long])
    except GetoptError as error:
        print(f"{name}: not run under gradsafe fix: {error}", file=sys.stderr)
        return 1
    options = {long.get(option, option[1]) for option, _ in given}
    # The shell hands on a pattern that matches nothing on the disk.
    paths = [path for word in paths for path in ([word] if os.path.lexists(word) else glob.glob(word) or [word])]
    status = 0
    for job in _pairs(options, paths) if name in ("cp", "mv", "ln") else zip(paths):
        try:
            act(options, *job)
        except OSError as error:
            print(f"{name}: {error}", file=sys.stderr)
            status = 1
    return status


def _pairs(options: Container[str], paths: list[str]) -> list[tuple[str, ...]]:
    *sources, last = paths if len(paths) > 1 else [*paths, "."]
    if len(sources) == 1 and ("T" in options or not os.path.isdir(last) or ("n" in options and os.path.islink(last))):
        return [(sources[0], last)]
    return [(source, os.path.join(last, os.path.basename(source.rstrip("/")))) for source in sources]
