"""Brings rank 0's report back from the workers of `ddp_spawn` and `ddp_fork`.

Lightning returns no callback state from its workers, but it does pickle `trainer.state` back to the parent.
A parcel rides on that object and delivers itself when it is unpickled.
"""

from __future__ import annotations

import os
import uuid
import weakref
from typing import Any

from gradsafe_plugins.report.model import Report

_mailboxes: weakref.WeakValueDictionary[str, Mailbox] = weakref.WeakValueDictionary()


class Mailbox:
    """Holds the report that a worker's copy of the callback sent to the original."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._process = os.getpid()
        self._address = uuid.uuid4().hex
        _mailboxes[self._address] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_process"] == os.getpid():
            Mailbox.__init__(self)  # a copy within one process is a callback in its own right
        else:
            self.__dict__.update(state)

    def send_home(self, report: Report, trainer_state: Any) -> None:
        if os.getpid() != self._process:
            # A list, since a Trainer may have several of these callbacks.
            vars(trainer_state).setdefault("_gradsafe_parcels", []).append(_Parcel(self._address, report))


class _Parcel:
    """A report on its way from a worker, which delivers itself when it is unpickled."""

    def __init__(self, address: str, report: Report) -> None:
        self.address = address
        self.report = report

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        mailbox = _mailboxes.get(self.address)
        if mailbox is not None:
            mailbox.report = self.report
