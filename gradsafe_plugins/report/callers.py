"""The frames of a stack that are worth showing: not those of the tool that started the program."""

from __future__ import annotations

import re

from gradsafe_plugins.report.model import Frame, Site
from gradsafe_plugins.report.phrases import is_cell

_PACKAGES = (
    *("pytest", "_pytest", "pluggy", "xdist", "execnet", "pytest_asyncio", "anyio", "hypothesis", "nose2", "coverage"),
    *("hydra", "hydra_plugins", "submitit", "absl", "click", "typer", "fire"),
    *("IPython", "ipykernel", "ipykernel_launcher", "traitlets", "tornado", "zmq", "nest_asyncio", "decorator"),
    *("google/colab", "colab_kernel_launcher", "debugpy", "ipdb"),
)
_COMMANDS = ("pytest", "py.test", "ipython", "ipython3", "nose2", "coverage")
# Only where pip puts them, since a project may well have a hydra.py or a folder fire/ of its own.
# The standard library, with unittest and asyncio, is never in a stack.
_PLUMBING = re.compile(
    rf"/(?:site|dist)-packages/(?:{'|'.join(_PACKAGES)})(?:/|\.py$)"
    rf"|/(?:bin|Scripts)/(?:{'|'.join(map(re.escape, _COMMANDS))})(?:$|\.exe/)"
)


def callers_of(site: Site) -> list[Frame]:
    """Innermost first."""
    callers = []
    calls_plumbing = False
    # Whatever runs a cell is the notebook's own, wherever it is installed.
    cells = (at for at, frame in enumerate(site.stack) if is_cell(frame.file) and frame.function == "<module>")
    for frame in reversed(site.stack[next(cells, 0) : -1]):
        # A tool also runs code that it generates, such as the `python -c` that starts a worker of xdist.
        is_generated = frame.file.startswith("<") and not frame.source
        calls_plumbing = bool(_PLUMBING.search(frame.file.replace("\\", "/"))) or (calls_plumbing and is_generated)
        if not calls_plumbing:
            callers.append(frame)
    return callers
