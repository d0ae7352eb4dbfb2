"""Source text written twice at once: as the program, and as its oracle."""

import contextlib


class Source:
    def __init__(self):
        self.program = []
        self.oracle = []
        self.write_lines = set()
        self._indent = ""

    def add(self, text, oracle=None, writes=False):
        self.program.append(self._indent + text)
        self.oracle.append(self._indent + (oracle or text))
        if writes:
            self.write_lines.add(len(self.program))

    @contextlib.contextmanager
    def suite(self, header):
        self.add(header)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]
