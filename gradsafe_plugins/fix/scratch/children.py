"""Hands the layer on to the Python processes that a trial starts."""

from __future__ import annotations

import functools
import os
from typing import Any, MutableMapping

from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.native import READ, place_for

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_POPEN_PARAMETERS = ("args", "bufsize", "executable", "stdin", "stdout", "stderr", "preexec_fn", "close_fds", "shell")


def hand_on(layer: Layer, environment: MutableMapping[str, str]) -> None:
    own_path = [entry for entry in os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep) if entry]
    environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_BOOT, *own_path]))
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    environment["GRADSAFE_SCRATCH"] = layer.home


def install(layer: Layer, subprocess: Any) -> None:
    """A child may get an environment of the program's making, or a folder or script that is only in the layer."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def __init__(process: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.update(zip((*_POPEN_PARAMETERS, "cwd", "env"), args))
        folder, words = kwargs.get("cwd"), kwargs.get("args")
        if kwargs.get("env") is not None:
            kwargs["env"] = {os.fsdecode(name): value for name, value in kwargs["env"].items()}
        hand_on(layer, os.environ if kwargs.get("env") is None else kwargs["env"])
        if folder is not None and os.path.isdir(folder):
            kwargs["cwd"] = layer.for_entering(folder)
        if isinstance(words, (list, tuple)) and words and os.path.basename(os.fsdecode(words[0])).startswith("python"):
            kwargs["args"] = _with_script_found(layer, list(words), os.fsdecode(folder or "."))
        original(process, **kwargs)

    subprocess.Popen.__init__ = __init__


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
