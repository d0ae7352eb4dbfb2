"""Source text written twice at once: as the program, and as its oracle."""

import contextlib
import enum


class Write(enum.Enum):
    """How much of a write gradsafe can see."""

    WRAPPED = "gradsafe intercepts it, so it can copy the old values and name the line"
    NOTICED = "gradsafe can only notice it afterwards, by the tensor's version or values"
    UNSEEN = "only a checksum shows it"


class Source:
    def __init__(self):
        self.program = []
        self.oracle = []
        self.write_lines = {}
        self._indent = ""

    def add(self, text, oracle=None, writes=None):
        """Add a line. If it writes to a tensor, `writes` is the `Write` that says how."""
        self.program.append(self._indent + text)
        self.oracle.append(self._indent + (oracle or text))
        if writes:
            line = len(self.program)
            self.write_lines[line] = writes
            self.oracle[-1] += f"; oracle.after_write({line})"

    @contextlib.contextmanager
    def suite(self, header):
        self.add(header)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]
