"""Which writes the tripwire need not copy, although something else holds their target."""

from __future__ import annotations

from gradsafe_plugins.ledger.events import Write
from gradsafe_plugins.ledger.places import Line, line_of

ROUNDS_TO_TRUST = 16
_MAX_HABITS = 65_536


class Habit:
    """One line writing to tensors with one count of holders. A new save changes the count, and so makes a new habit."""

    def __init__(self, guilty_lines: set[Line | None]) -> None:
        self.is_trusted = False
        self.is_harmless = False  # it is known that no holder was an unhooked slot
        self.write: Write | None = None  # one that it made, to name it by
        self._guilty_lines = guilty_lines
        self._reaches_slots = False
        self._rounds = 0

    @property
    def line(self) -> Line | None:
        return None if self.write is None else line_of(self.write.place)

    def acquit(self) -> None:
        self.is_harmless = self.is_trusted = not self._reaches_slots

    def note_unread(self) -> None:
        """One more round of its copies is dropped."""
        self._rounds += 1
        if self._rounds >= ROUNDS_TO_TRUST and not self._reaches_slots and self.line not in self._guilty_lines:
            self.is_trusted = True

    def keep_copying(self) -> None:
        """It has reached a slot in the graph of a backward."""
        self._reaches_slots, self.is_trusted, self.is_harmless = True, False, False


class Habits:
    """By their signatures."""

    def __init__(self) -> None:
        self._known: dict[object, Habit] = {}
        self._guilty_lines: set[Line | None] = set()

    def of(self, signature: object) -> Habit:
        habit = self._known.get(signature)
        if habit is None:
            if len(self._known) >= _MAX_HABITS:
                self._known.clear()
            habit = self._known[signature] = Habit(self._guilty_lines)
        return habit

    def distrust(self, guilty: Habit) -> None:
        """A backward has read what it overwrote. Unread copies no longer speak for any habit of its line."""
        guilty.keep_copying()
        if guilty.line not in self._guilty_lines:
            self._guilty_lines.add(guilty.line)
            for habit in list(self._known.values()):
                if habit.line == guilty.line:
                    habit.is_trusted = habit.is_harmless
