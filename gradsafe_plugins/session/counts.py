"""This module counts the iterations of a run for its report, by how closely each was checked."""

from __future__ import annotations

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.session.plan import Phase, Plan

UNCHECKED = "`always_on` is off, so a fault that began after the first iterations may have been missed"

_WATCHING = Phase.WATCHING  # looking up an enum's member is slow


class Counts:
    """This class keeps `report.checked`. It counts changes of the iteration's number, as declared numbers may jump."""

    def __init__(self, report: Report) -> None:
        self._blind_spots = report.blind_spots
        self._checked = checked = report.checked
        checked.total_iterations = checked.tripwire_iterations = checked.unchecked_iterations = 0
        checked.sampled_iterations = 0
        self._iteration: int | None = None
        self._unwatched_plan: Plan | None = None  # the plan of the current iteration, if outside the window
        self._watched_iteration: int | None = None
        self._saves_before = 0

    def begin(self) -> None:
        """Start a session, which has its own numbers for iterations and saves."""
        self._iteration = self._unwatched_plan = self._watched_iteration = None
        self._saves_before = self._checked.saved_tensors

    def count_iteration(self, iteration: int, plan: Plan) -> None:
        """Count the iteration of a backward that is starting, in any phase, unless it is counted already."""
        if iteration == self._iteration:
            return
        self._iteration = iteration
        checked = self._checked
        checked.total_iterations = (checked.total_iterations or 0) + 1
        self._unwatched_plan = None
        if plan.phase is not _WATCHING:
            self._unwatched_plan, self._watched_iteration = plan, None
            self._count_unwatched(plan, 1)

    def count_backward(self, iteration: int, saves: int) -> None:
        """Count a backward that has ended inside the window."""
        self._checked.backwards += 1
        self._checked.saved_tensors = self._saves_before + saves
        self.count_watched(iteration)

    def count_watched(self, iteration: int) -> None:
        """Count an iteration as inside the window, unless it is counted already."""
        if self._watched_iteration != iteration:
            self._watched_iteration = iteration
            self._checked.iterations += 1
            if iteration == self._iteration and self._unwatched_plan is not None:
                self._count_unwatched(self._unwatched_plan, -1)  # the window has reopened within the iteration
                self._unwatched_plan = None

    def _count_unwatched(self, plan: Plan, change: int) -> None:
        checked = self._checked
        if plan.hooks:
            checked.tripwire_iterations = (checked.tripwire_iterations or 0) + change
            if plan.checksums:
                checked.sampled_iterations = (checked.sampled_iterations or 0) + change
            return
        checked.unchecked_iterations = (checked.unchecked_iterations or 0) + change
        if not checked.unchecked_iterations:
            self._blind_spots[:] = [spot for spot in self._blind_spots if spot != UNCHECKED]
        elif not plan.gradients and UNCHECKED not in self._blind_spots:  # compiled autograd has its own blind spot
            self._blind_spots.append(UNCHECKED)
