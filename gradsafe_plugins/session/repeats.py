"""Nearly every backward of a faulty run meets just the faults that the last one from its place did."""

from __future__ import annotations

from gradsafe_plugins.ledger.events import Backward, Read, Write
from gradsafe_plugins.report.model import Finding

_MAX_PLACES = 64


class Repeats:
    """Recognises such a backward, so that its findings need only be counted."""

    def __init__(self) -> None:
        self._faults: dict[object, list[object]] = {}  # these two: by the identity of a backward
        self._findings: dict[object, list[Finding]] = {}

    def is_repeat(self, backward: Backward) -> bool:
        faults = [_fault_of(read, read.write) for read in backward.reads if read.write is not None and not read.loss]
        if len(faults) == len(backward.reads) and faults == self._faults.get(backward.identity):
            return True
        if len(self._faults) > _MAX_PLACES:
            self._faults.clear()
            self._findings.clear()
        self._faults[backward.identity] = faults
        self._findings.pop(backward.identity, None)
        return False

    def note_findings(self, backward: Backward, findings: list[Finding] | None) -> None:
        """None: the rules must see the next one all the same."""
        if findings is None:
            self._findings.clear()
        else:
            self._findings[backward.identity] = findings

    def findings_of(self, repeat: Backward) -> list[Finding] | None:
        return self._findings.get(repeat.identity)


def _fault_of(read: Read, write: Write) -> object:
    """The id comes first, so that two modules are never compared by an `__eq__` of their own."""
    victim = id(read.place[1]), read.place, read.stock_raises, read.copied_bytes
    return victim, write.place and write.place[0], write.operation, write.to_activation
