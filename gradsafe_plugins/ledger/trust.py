"""Which writes the tripwire need not copy, although something else holds their target."""

from __future__ import annotations

from gradsafe_plugins.ledger.events import Write

ROUNDS_TO_TRUST = 16
_MAX_HABITS = 65_536


class Habit:
    """One line writing to tensors with one count of holders. A new save changes the count, and so makes a new habit."""

    def __init__(self) -> None:
        self.is_trusted = False
        self.is_harmless = False  # it is known that no holder was an unhooked slot
        self.write: Write | None = None  # one that it made, to name it by
        self._is_guilty = False
        self._rounds = 0

    def acquit(self) -> None:
        self.is_harmless = self.is_trusted = not self._is_guilty

    def note_unread(self) -> None:
        """One more round of its copies is dropped."""
        self._rounds += 1
        self.is_trusted |= self._rounds >= ROUNDS_TO_TRUST and not self._is_guilty

    def distrust(self) -> None:
        """It has reached a slot that a backward needed."""
        self._is_guilty, self.is_trusted, self.is_harmless = True, False, False


class Habits:
    """By their signatures."""

    def __init__(self) -> None:
        self._known: dict[object, Habit] = {}

    def of(self, signature: object) -> Habit:
        habit = self._known.get(signature)
        if habit is None:
            if len(self._known) >= _MAX_HABITS:
                self._known.clear()
            habit = self._known[signature] = Habit()
        return habit
