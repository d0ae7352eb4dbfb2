"""Hands the layer on to the processes that a trial starts: to Python, and to the shell's file commands."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from typing import Any, MutableMapping

from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.commands import COMMANDS
from gradsafe_plugins.fix.scratch.native import READ, place_for
from gradsafe_plugins.fix.scratch.stand_ins import StandIn, rebind

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_POPEN_PARAMETERS = ("args", "bufsize", "executable", "stdin", "stdout", "stderr", "preexec_fn", "close_fds", "shell")
_SHELLS = ("sh", "dash", "bash", "zsh")
_ASKS_GIT = re.compile(r"git (rev-parse|describe|log|show|status|diff|branch)\b[^;&|>\n]*")


def hand_on(layer: Layer, environment: MutableMapping[str, str]) -> None:
    environment["PYTHONPATH"] = _with_boot(environment.get("PYTHONPATH", ""))
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    environment["GRADSAFE_SCRATCH"] = layer.home


def _with_boot(path: str) -> str:
    return os.pathsep.join(dict.fromkeys([_BOOT, *filter(None, os.fsdecode(path).split(os.pathsep))]))


def install_os(layer: Layer) -> None:
    """The program may set PYTHONPATH, and then start a process in any way."""
    set_variable, system = type(os.environ).__setitem__, os.system

    def __setitem__(environment: Any, name: Any, value: Any) -> None:
        set_variable(environment, name, _with_boot(value) if name == "PYTHONPATH" and isinstance(value, str) else value)

    def run(command: Any) -> int:
        hand_on(layer, os.environ)
        return system(_contained_line(layer, command))

    type(os.environ).__setitem__ = __setitem__  # type: ignore[method-assign]
    rebind([(system, StandIn(system, run))])
    hand_on(layer, os.environ)


def install_subprocess(layer: Layer, subprocess: Any) -> None:
    """A child may get an environment of the program's making, or a folder or script that is only in the layer."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def __init__(process: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.update(zip((*_POPEN_PARAMETERS, "cwd", "env"), args))
        folder, given = kwargs.get("cwd"), kwargs["args"]
        words = [given] if isinstance(given, (str, bytes, os.PathLike)) else list(given)
        if kwargs.get("env") is not None:
            kwargs["env"] = {os.fsdecode(name): value for name, value in kwargs["env"].items()}
        hand_on(layer, os.environ if kwargs.get("env") is None else kwargs["env"])
        if _ASKS_GIT.fullmatch(" ".join(map(os.fsdecode, words))) and os.path.isdir(folder or "."):
            kwargs["cwd"] = _nearest_on_disk(layer, folder or ".")  # git looks for its repository above that
        elif folder is not None and os.path.isdir(folder):
            kwargs["cwd"] = layer.for_entering(folder)
        if words and kwargs.get("shell") and os.path.basename(os.fsdecode(kwargs.get("executable") or "sh")) in _SHELLS:
            kwargs["args"] = [_contained_line(layer, words[0]), *words[1:]]
        elif words and kwargs.get("executable") is None:
            kwargs["args"] = _contained_words(layer, words, os.fsdecode(folder or "."))
        original(process, **kwargs)
        process.args = given if isinstance(given, (str, bytes, os.PathLike, list, tuple)) else words

    subprocess.Popen.__init__ = __init__


def _nearest_on_disk(layer: Layer, folder: Any) -> str:
    entry = layer.find(folder)
    while not entry.source_folder:
        entry = entry.parent
    return entry.source_folder


def _file_command(layer: Layer) -> list[str]:
    return [sys.executable, "-ISB", os.path.join(_BOOT, "file_command.py"), layer.home]


def _contained_line(layer: Layer, line: Any) -> str:
    """Functions, unlike a PATH of ours, leave alone the scripts that the line calls, such as a compiler's."""
    ours = shlex.join(_file_command(layer))
    functions = "".join(f'{name}() {{ {ours} {name} "$@"; }}; ' for name in COMMANDS)
    # A `cd` that failed would let the rest of the line loose on the wrong folder.
    functions += f'cd() {{ command cd "$@" 2>/dev/null || {{ _to=$({ours} cd "$@") && command cd "$_to"; }}; }}; '
    assignment = r"((?:^|[;&|(\n]|\bexport|\benv)\s*(?:\w+=\S*\s+)*PYTHONPATH=)"
    return functions + re.sub(assignment, lambda match: f"{match[1]}{shlex.quote(_BOOT)}:", os.fsdecode(line))


def _contained_words(layer: Layer, words: list[Any], folder: str) -> list[Any]:
    place, name = os.path.split(os.fsdecode(words[0]))
    if name in COMMANDS and place in ("", "/bin", "/usr/bin"):
        return [*_file_command(layer), name, *words[1:]]
    if name in _SHELLS and len(words) > 2 and words[1] == "-c":
        return [*words[:2], _contained_line(layer, words[2]), *words[3:]]
    return _with_script_found(layer, words, folder) if name.startswith("python") else words


def _with_script_found(layer: Layer, words: list[Any], folder: str) -> list[Any]:
    """Python opens its script in native code."""
    for index, word in enumerate(map(os.fsdecode, words)):
        if word in ("-c", "-m"):
            break
        if word.endswith(".py"):
            script = os.path.join(os.getcwd(), folder, word)
            place = place_for(layer, script, READ)
            if place != script or layer.for_entering(folder).startswith(layer.files):
                words[index] = place
            break
    return words
