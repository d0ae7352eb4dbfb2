"""Follows DDP's reducers, and the program's own collectives, each only while there is something to learn."""

from __future__ import annotations

import functools
from typing import Any, Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.collectives import Collectives
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.replicas import Replicas


class ReductionWrappers:
    """This class wraps DDP's reducers and the program's collectives, each only while `Replicas` needs them."""

    def __init__(
        self,
        replicas: Replicas,
        collectives: Collectives,
        watch_saves: Callable[[Replacements, Callable[[Any], None]], None],
    ) -> None:
        self._replicas = replicas
        self._collectives = collectives
        self._watch_saves = watch_saves
        self._run, self._window = Replacements(), Replacements()  # each is live while the run, or the window, lasts
        self._run.live = self._window.live = False
        self._installed: dict[Callable[[Replacements], None], Replacements] = {}
        replicas.on_change = self._switch

    def install(self, replacements: Replacements) -> None:
        """Notice DDP wrappers for the whole run. One may be made at any time, and local SGD may average late."""
        replacements.after_restoring(self._switch)
        self._run = replacements
        ddp.wrap_set_up(replacements, functools.partial(_as_ours, self._replicas.meet))
        for wrapper in ddp.existing_wrappers():
            self._replicas.meet(wrapper, is_new=False)

    def install_while_watching(self, replacements: Replacements) -> None:
        replacements.after_restoring(self._switch)
        self._replicas.begin_window()
        self._window = replacements
        self._switch()

    def _switch(self) -> None:
        wanted: dict[Callable[[Replacements], None], object] = {
            self._follow_forwards: self._run.live and self._window.live and self._replicas.known,
            self._follow_collectives: self._run.live and self._replicas.suspects,
        }
        for install, is_wanted in wanted.items():
            installed = self._installed.get(install)
            if is_wanted and installed is None:
                install(self._installed.setdefault(install, Replacements()))
            elif installed is not None and not is_wanted:
                installed.restore()
                self._installed.pop(install, None)

    def _follow_forwards(self, replacements: Replacements) -> None:
        self._watch_saves(replacements, self._replicas.note_save)
        ddp.wrap_reducers(replacements, functools.partial(_as_ours, self._replicas.note_prepared))

    def _follow_collectives(self, replacements: Replacements) -> None:
        self._collectives.listen(replacements, functools.partial(_as_ours, self._replicas.note_collective))


def _as_ours(handler: Callable[[Any], None], argument: Any) -> None:
    with our_code():
        handler(argument)
