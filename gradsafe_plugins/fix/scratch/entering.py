"""Puts this process under the layer."""

from __future__ import annotations

import sys
from functools import partial

from gradsafe_plugins.fix.scratch import (
    backstop,
    children,
    databases,
    hub,
    native,
    python_files,
    shared_memory,
    trackers,
)
from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.stand_ins import when_loaded


def enter(home: str) -> None:
    """`home` is the real path of a `ScratchFolder`. There is no way back."""
    sys.dont_write_bytecode = True
    layer = Layer(home)
    python_files.install(layer)
    when_loaded(
        {
            **{name: partial(native.install, layer, calls) for name, calls in native.CALLS.items()},
            **trackers.switches(layer.temporary),
            "huggingface_hub.hf_api": hub.switch_off_pushes,
            "huggingface_hub.repocard": hub.skip_model_cards,
            "tensorboard.compat": native.keep_tensorboard_in_python,
            "sqlite3": partial(databases.install_sqlite, layer),
            "dbm.gnu": partial(databases.install_dbm, layer, [""]),
            "dbm.ndbm": partial(databases.install_dbm, layer, [".db", ".dir", ".pag"]),
            "subprocess": partial(children.install_subprocess, layer),
            "multiprocessing.shared_memory": partial(shared_memory.note_memory, home),
            "multiprocessing.resource_tracker": partial(shared_memory.note_semaphores, home),
        }
    )
    trackers.set_environment()
    children.install_os(layer)
    backstop.install(home)
