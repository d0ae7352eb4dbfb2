"""The callback brings rank 0's report back from the workers of `ddp_spawn` and `ddp_fork` with this module.

Lightning returns no callback state from its workers, but it does pickle `trainer.state` back to the parent.
The report is attached to that object, and hands itself to the parent's callback when it is unpickled. Lightning 1.5
sends back only a few values in a queue, so there the report is attached to the first of them.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsafe_plugins.integrations.lightning.driver import strategy_of
from gradsafe_plugins.report.model import Report

# The parent reads only after its workers have ended, so a worker that filled the pipe would wait for ever.
_FITS_IN_A_PIPE = 4096

_mailboxes: weakref.WeakValueDictionary[str, Mailbox] = weakref.WeakValueDictionary()


class Mailbox:
    """A Mailbox receives the report that a worker's copy of the callback sends to the parent's callback."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._process = os.getpid()
        self._address = uuid.uuid4().hex
        _mailboxes[self._address] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_process"] == os.getpid():
            Mailbox.__init__(self)  # a copy in the same process is a separate callback, with its own address
        else:
            self.__dict__.update(state)

    @property
    def is_in_worker(self) -> bool:
        return os.getpid() != self._process

    def send_home(self, report: Report, trainer: Any) -> None:
        if not self.is_in_worker:
            return
        message = _Message(self._address, report)
        queue = getattr(strategy_of(trainer), "mp_queue", None)
        if queue is None:
            # A list, since a Trainer may have several of these callbacks.
            vars(trainer.state).setdefault("_gradsafe_reports", []).append(message)
            return
        put = queue.put

        # Attach the report to Lightning's first item, since the parent reads the queue's items by position.
        def put_with_report(item: object) -> None:
            queue.put, message.item = put, item
            put(message)

        queue.put = put_with_report


@dataclass(eq=False)
class _Message:
    """A _Message carries a report from a worker. Unpickling it delivers the report, and returns `item`."""

    address: str
    report: Report
    item: object = None

    def __deepcopy__(self, memo: object) -> _Message:
        return self  # Lightning copies its state before sending it, which must not deliver the report in the worker

    def __reduce__(self) -> tuple[Any, ...]:
        content = pickle.dumps(self.report)
        if len(content) <= _FITS_IN_A_PIPE:
            return _deliver, (self.address, content, self.item)
        with tempfile.NamedTemporaryFile(prefix="gradsafe-", delete=False) as file:
            file.write(content)
        return _deliver, (self.address, Path(file.name), self.item)


def _deliver(address: str, source: bytes | Path, item: object) -> object:
    content = source if isinstance(source, bytes) else source.read_bytes()
    if isinstance(source, Path):
        source.unlink()
    if mailbox := _mailboxes.get(address):
        mailbox.report = pickle.loads(content)
    return item
