"""This module decides whether the repairs of a backward are exact. backwards.py calls it before and after each one.

A repair takes PyTorch's error away, so whatever cannot be shown to be exact forbids it, and the run stops.
"""

from __future__ import annotations

import functools

from gradsafe_plugins._torch.engine import Node, in_forward_mode
from gradsafe_plugins._torch.entry_points import loaded_extension
from gradsafe_plugins.loop.events import Backward, Read
from gradsafe_plugins.loop.graph import MAX_NODES, fields_among, nodes_in, roots_of
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.originals import records_in
from gradsafe_plugins.session.controller import Controller
from gradsafe_plugins.session.plan import Phase

_TANGENTS = "forward-mode AD is on, and its tangents are saved where gradsafe cannot copy them"
_UNHOOKED = (
    "gradsafe could not see what part of the graph saved, such as under torch.func "
    "or on a thread that was started before gradsafe"
)
_OLD_UNCHECKED_GRAPH = (
    "a backward used a graph from an iteration that always_on=False left unchecked, "
    "and an optimizer may have changed its weights since without PyTorch noticing"
)
_EARLY_FORWARD = (
    "part of a forward pass ran before gradsafe started, or on a thread that was started before it; "
    "only PyTorch's own check applied there"
)
_UNCHECKED_STEP = "an optimizer step that gradsafe could not check ran between this graph's forward and its backward"
_COMPILED = "compiled autograd runs this backward, so gradsafe cannot see what else it reads"
_OTHER_FAULT = "in the same backward, a checkpoint recomputes different values or a gradient is overwritten"
_UNVERIFIED = (
    "{} may have written to the tensor before gradsafe copied it, and values were not compared in this iteration "
    '(check_iters="all" compares them in every iteration)'
)
_MAX_SITES = 64


class Proof:
    """This class finds the reasons to stop that belong to a whole backward, and not to one saved tensor or hook."""

    def __init__(self, controller: Controller) -> None:
        self.has_met_changed_flags = False  # a `create_graph` backward ran after a saved `requires_grad` changed
        self._controller, self._loop, self._tracker = controller, controller.loop, controller.tracker
        self._forbid_repairs = controller.loop.running.forbid_repairs
        self._on_blind = controller.reporter.note_blind_spot
        self._sites: set[object] = set()  # the call sites of the backwards whose graphs have been searched
        self._verified: set[object] = set()  # the faulty lines for which no unseen write can have preceded the copy
        self._has_met_unhooked = False
        self._iteration = self._newest_callback = -1
        self._last_watched = 0  # the last iteration in the window
        self._reason = ""  # a reason to stop from an earlier backward of this iteration
        self._repairs: list[Read] = []  # what an earlier backward of this iteration has repaired

    def before(self, backward: Backward) -> None:
        """Check the graph of a backward while it still holds its saved tensors."""
        tracker, is_watching = self._tracker, self._controller.phase is Phase.WATCHING
        # A new call site can seem to begin an iteration. It has not, if the same Functions and hooks await backward.
        is_same = tracker.callbacks.waiting and tracker.callbacks.newest == self._newest_callback
        if backward.iteration != self._iteration and not is_same:
            self._reason, self._repairs = "", []
            tracker.callbacks.begin_iteration()
        self._iteration, self._newest_callback = backward.iteration, tracker.callbacks.newest
        if backward.creates_graph and tracker.saves.has_changed_flags():
            self.has_met_changed_flags = True
            if self._controller.can.stock_flags:
                follow = functools.partial(tracker.originals.follow_changed_flags, roots_of(backward.outputs))
                HOOK_STACK.without_ours(follow)
        is_new = is_watching and backward.identity not in self._sites and len(self._sites) < _MAX_SITES
        may_repair = tracker.saves.damaged.references or tracker.regions.repaired
        may_be_unhooked = is_watching or self._has_met_unhooked or HOOK_STACK.was_disabled
        if is_new or (may_repair and may_be_unhooked):
            self._sites.add(backward.identity)
            self._look_for_unhooked(roots_of(backward.outputs))
        if is_watching:
            self._last_watched = backward.iteration

    def _look_for_unhooked(self, roots: list[Node]) -> None:
        """Forbid repairs if the graph holds tensors that were saved without our hooks, since those get no copy."""
        nodes = nodes_in(roots)
        # Torch 2 saves a Python number as a zero-dimensional tensor, and does not pass it to the hooks.
        tensors = (tensor for field in fields_among(nodes) for tensor in field.unhooked())
        found = HOOK_STACK.is_blocked or any(tensor.requires_grad or tensor.dim() for tensor in tensors)
        is_explained = HOOK_STACK.was_disabled or HOOK_STACK.is_blocked or self._controller.unchecked_until
        if found and not is_explained:
            self._has_met_unhooked = True
            self._on_blind(_EARLY_FORWARD)
        if (
            found
            and self._controller.unchecked_until
            and any(info.may_hide_writes for info in self._loop.gradients.mine())
        ):
            self._on_blind(_OLD_UNCHECKED_GRAPH)
        if found or (is_explained and len(nodes) >= MAX_NODES):
            self._forbid_repairs(_UNHOOKED)

    def _check_unseen_writers(self, faulty: list[Read]) -> None:
        """Forbid repairs if some code may have written unseen before a copy, unless checksums have ruled that out."""
        reads = [read for read in faulty if read.copy and read.key and read.line_key not in self._verified]
        may_be_spoiled = reads and not self._controller.plan.checksums
        if may_be_spoiled and (name := loaded_extension()):
            self._forbid_repairs(_UNVERIFIED.format(f"the C++ extension {name}"))
        elif may_be_spoiled and any(read.copy_may_be_late for read in reads):
            self._forbid_repairs(_UNVERIFIED.format("NumPy or another process"))
        else:
            self._verified.update(read.line_key for read in reads)

    def before_compiled_autograd(self, backward: Backward) -> None:
        """Unpack each saved tensor now, since compiled autograd traces our unpack hook, which then checks nothing."""
        saves = self._tracker.saves
        self._forbid_repairs(_COMPILED)
        saves.expect_tracing()
        if any(not saved.is_simple or saved.has_moved for saved in saves):
            for field in fields_among(nodes_in(roots_of(backward.outputs))):
                for saved in records_in(field, saves):
                    saves.unpack(saved)

    def after(self, backward: Backward, unknown_step: int) -> None:
        """Refuse the repairs that may not be exact, also those of earlier backwards in the same iteration."""
        faulty, tracker = backward.faulty_reads, self._tracker
        if faulty or self._repairs:
            tracker.callbacks.look_into_modules({read.key: read.write for read in faulty if read.write})
        if backward.differences or backward.spoiled_gradients:
            self._forbid_repairs(_OTHER_FAULT)
        self._reason = backward.reasons_to_stop.get(None, self._reason)
        if not faulty and self._repairs and self._reason:
            faulty = self._repairs
            backward.reads.extend(faulty)
        if not faulty:
            return
        self._repairs = faulty
        changed = tracker.calls.changed_state
        if changed is not None and changed[0] >= self._last_watched:  # such a change is detected only in the window
            self._forbid_repairs(changed[1])
        if self._reason:
            self._forbid_repairs(self._reason)
        self._check_unseen_writers(faulty)
        if in_forward_mode():
            self._forbid_repairs(_TANGENTS)
        if any(0 < read.serial < max(unknown_step, self._controller.unchecked_until) for read in backward.reads):
            self._forbid_repairs(_UNCHECKED_STEP)
        if self._controller.phase is Phase.WATCHING:
            tracker.callback_wrappers.note_leaves(gradient.parameter for gradient in self._loop.gradients.refresh())
        steps = {read.write.step for read in faulty if read.write and read.write.step}
        overwritten = {read.key for read in faulty}.union(*(step.storages for step in steps))
        tracker.callback_wrappers.check_leaf_hooks(overwritten)
        tracker.callback_wrappers.check_functions()
        backward.refuse_unsafe_repairs()
