"""Brings rank 0's report back from the workers of `ddp_spawn` and `ddp_fork`.

Lightning returns no callback state from its workers, but it does pickle `trainer.state` back to the parent.
A parcel rides on that object and delivers itself when it is unpickled. Lightning 1.5 sends back only a few values
in a queue, so there the parcel rides on the first of them.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from gradsafe_plugins.integrations.lightning.driver import strategy_of
from gradsafe_plugins.report.model import Report

# The parent reads only after its workers have ended, so a worker that filled the pipe would wait for ever.
_FITS_IN_A_PIPE = 4096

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

    @property
    def is_in_worker(self) -> bool:
        return os.getpid() != self._process

    def send_home(self, report: Report, trainer: Any) -> None:
        if not self.is_in_worker:
            return
        parcel = _Parcel(self._address, report)
        queue = getattr(strategy_of(trainer), "mp_queue", None)
        if queue is None:
            # A list, since a Trainer may have several of these callbacks.
            vars(trainer.state).setdefault("_gradsafe_parcels", []).append(parcel)
        else:
            _send_with_next_item(queue, parcel)


class _Parcel:
    """A report on its way from a worker. Unpickling delivers the report, and gives `carrier` in the parcel's place."""

    def __init__(self, address: str, report: Report) -> None:
        self.address = address
        self.report = report
        self.carrier: object = None

    def __deepcopy__(self, memo: object) -> _Parcel:
        return self  # Lightning copies its state before sending it, which must not deliver the report in the worker

    def __reduce__(self) -> tuple[Any, ...]:
        content = pickle.dumps(self.report)
        if len(content) <= _FITS_IN_A_PIPE:
            return _deliver, (self.address, content, self.carrier)
        with tempfile.NamedTemporaryFile(prefix="gradsafe-", delete=False) as file:
            file.write(content)
        return _deliver_file, (self.address, file.name, self.carrier)


def _send_with_next_item(queue: Any, parcel: _Parcel) -> None:
    """An item of its own would be mistaken for one of Lightning's, which the parent reads by position."""
    put = queue.put

    def put_with_parcel(item: object) -> None:
        queue.put, parcel.carrier = put, item
        put(parcel)

    queue.put = put_with_parcel


def _deliver(address: str, content: bytes, carrier: object) -> object:
    mailbox = _mailboxes.get(address)
    if mailbox is not None:
        mailbox.report = pickle.loads(content)
    return carrier


def _deliver_file(address: str, path: str, carrier: object) -> object:
    content = Path(path).read_bytes()
    os.remove(path)
    return _deliver(address, content, carrier)
