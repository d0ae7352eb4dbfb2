"""This module follows which backwards have added to each parameter's `.grad`, for the rules on order.

It goes by identities and version counters, so a healthy run never waits for the device. session/ calls it around each
backward, clip and step, and saved/ for each write to a `.grad`.
"""

from __future__ import annotations

import operator
import re
import threading
import weakref
from typing import Any, Callable, Dict, Iterable, List, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradsafe_plugins._torch.devices import is_all_zero
from gradsafe_plugins._torch.engine import Node
from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.optimizers import is_set_up
from gradsafe_plugins._torch.tensors import local_part, storage_key, version_of
from gradsafe_plugins.loop.events import MAX_CONTRIBUTIONS, Backward, Gradient, OptimizerInfo, Step, next_serial
from gradsafe_plugins.loop.graph import MAX_NODES, leaf_of, nodes_in
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.source.places import Place, is_called_by_user

_ZEROING = {"zero_", "_foreach_zero_"}
_ZEROING_WITH_ZERO = {"fill_", "mul_", "__imul__", "_foreach_mul_"}
_ONLY_SCALING = re.compile(r"(^|_i?)(mul|div|truediv|clamp|clip|masked_fill|nan_to_num|sign|neg|unscale)_|all_?reduce")
_REPLACING = {"copy_", "_foreach_copy_", "fill_", "out=", "data"}
# An optimizer may clear gradients inside its own step, so these operations are recorded even there.
CLEARING_OPERATIONS = {*_ZEROING, "fill_", "__setitem__"}
_parameter_of = operator.attrgetter("parameter")
_ByStorage = Dict[int, Dict[int, List[Gradient]]]  # by the storage of `.grad`, then by its offset there


class Gradients:
    """This class holds the known optimizers, and the state of their parameters' gradients."""

    def __init__(self, running: Running) -> None:
        self.tracking = False  # whether contributions are being recorded
        self.optimizers: dict[int, OptimizerInfo] = {}
        self.before_release: Callable[[OptimizerInfo], None] = lambda _: None  # called when an optimizer is freed
        self._running = running
        self._training_threads: set[int] = set()  # the threads that have run a backward
        self._last_returned = 0  # serial of the last autograd.grad, whose result may be assigned by hand
        self._freed_one_only_skipped = False
        self.count = 0  # how many optimizers have been seen
        self.backwards = 0  # how many backwards have begun
        self.aliases = 0  # how often a parameter's `.data` was read; a write through it moves no version
        self.by_parameter: dict[int, Gradient] = {}  # the keys are the ids of the optimizers' parameters
        self._by_storage: dict[int, _ByStorage] = {}  # for each thread, since each sees only its own optimizers
        self._parameter_storages: set[int] | None = None

    def info(self, optimizer: Optimizer, created: Place | None = None) -> OptimizerInfo:
        """Return what is known about an optimizer, and register it if it is new."""
        key = id(optimizer)
        if key not in self.optimizers:
            self.count += 1
            reference = weakref.ref(optimizer, lambda _: self._release(key))
            self.optimizers[key] = OptimizerInfo(reference, type(optimizer).__name__, self.count, created)
        return self.optimizers[key]

    def unwrap(self, wrapper: Any) -> OptimizerInfo | None:
        """Return the optimizer that `wrapper` is, or the known one that has the same parameter groups."""
        if id(wrapper) in self.optimizers or (isinstance(wrapper, Optimizer) and is_set_up(wrapper)):
            return self.info(wrapper)
        groups = getattr(wrapper, "param_groups", None)
        known = list(self.optimizers.values())
        return next((info for info in known if getattr(info.optimizer(), "param_groups", ()) is groups), None)

    def is_scaler_stuck(self) -> bool:
        """Return whether a GradScaler keeps skipping the steps of some optimizer, even of one since freed."""
        return self._freed_one_only_skipped or any(info.is_only_skipped for info in list(self.optimizers.values()))

    def _release(self, key: int) -> None:
        info = self.optimizers.pop(key)
        self.before_release(info)
        self._freed_one_only_skipped |= info.is_only_skipped
        self._disown(info)
        info.let_go_of_parameters()
        self._by_storage = {}

    def _disown(self, info: OptimizerInfo) -> None:
        for gradient in info.gradients:
            gradient.owners = [owner for owner in gradient.owners if owner is not info]
            if not gradient.owners:
                self.by_parameter.pop(id(gradient.parameter), None)
        info.gradients = []

    def awaits_a_step(self) -> bool:
        """Return whether some optimizer has yet to get its first gradient and take its first step."""
        waiting = [
            info
            for info in self.mine()
            if info.last_step is None and not info.got_gradient and (info.created or info.last_clear)
        ]
        return any(
            gradient.parameter.requires_grad and all(owner.last_step is None for owner in gradient.owners)
            for gradient in self.refresh(waiting)
        )

    def of(self, parameter: Tensor) -> Gradient | None:
        return self.by_parameter.get(id(parameter))

    def all_of(self, parameters: Iterable[Tensor]) -> list[Gradient]:
        return list(filter(None, map(self.by_parameter.get, map(id, parameters))))

    def holds_parameter(self, key: int) -> bool:
        """Return whether a parameter of some optimizer lies in the storage `key`."""
        if self._parameter_storages is None:
            parameters = (item for info in list(self.optimizers.values()) for item in info.parameters())
            self._parameter_storages = set(map(storage_key, parameters))
        return key in self._parameter_storages

    def holds_gradient(self, key: int) -> bool:
        """Return whether a `.grad` may lie in this storage."""
        index = self._by_storage.get(threading.get_ident())
        return self.tracking and key in (self._grads_by_storage() if index is None else index)

    def mine(self) -> list[OptimizerInfo]:
        """Return this thread's optimizers. Reading a `.grad` that another thread's backward assigns can crash."""
        thread, known = self._running.training_thread(), list(self.optimizers.values())
        if len(self._training_threads) < 2 and (thread in self._training_threads or not self._running.backwards):
            return known
        alone = all(backward.thread == thread for backward in self._running.backwards[:])
        return [
            info for info in known if info.thread == thread or (alone and info.thread not in self._training_threads)
        ]

    def has_optimizer(self, thread: int) -> bool:
        return any(info.thread == thread for info in list(self.optimizers.values()))

    def before_backward(self, backward: Backward) -> None:
        self.backwards += 1
        if backward.thread not in self._training_threads:
            alive = {thread.ident for thread in threading.enumerate()}
            self._training_threads = {backward.thread, *(self._training_threads & alive)}
        if not backward.accumulates:
            self._last_returned = backward.serial
        if self.tracking:
            self.note_changes_by_hand(self.refresh())

    def refresh(self, optimizers: Iterable[OptimizerInfo] | None = None) -> list[Gradient]:
        """Catch up with changes to `param_groups`, and return the gradients of these optimizers, or this thread's."""
        everything = []
        for info in self.mine() if optimizers is None else optimizers:
            parameters, known = info.parameters(), map(_parameter_of, info.gradients)
            if len(parameters) != len(info.gradients) or not all(map(operator.is_, parameters, known)):
                gradients = [self.by_parameter.setdefault(id(item), Gradient(item)) for item in parameters]
                self._disown(info)
                self.by_parameter.update(zip(map(id, parameters), gradients))
                info.gradients = gradients
                for gradient in gradients:
                    gradient.owners.append(info)
                self._parameter_storages = None
            everything += info.gradients
        return everything

    def track(self, tracking: bool) -> None:
        """Switch the recording of contributions on or off."""
        if self.tracking and not tracking:
            for gradient in list(self.by_parameter.values()):
                gradient.contributions = gradient.discarded = ()
                gradient.seen, gradient.last_stale, gradient.may_hold_stale = None, None, False
        self.tracking = tracking
        self._by_storage = {}

    def note_changes_by_hand(self, gradients: Iterable[Gradient]) -> None:
        """Record what the program has done to each `.grad` outside a backward: cleared, replaced or edited it."""
        by_hand: tuple[Backward, ...] = ()  # stands for any assignment by hand; made when first needed
        applied, owners = None, None
        for gradient in gradients:
            grad = gradient.parameter.grad
            if grad is None:
                if gradient.seen is not None:
                    if gradient.contributions is not applied or gradient.owners != owners:  # else as the last one
                        applied = None if gradient.is_unapplied() else gradient.contributions
                        owners = gradient.owners
                        gradient.clear()
                    gradient.contributions, gradient.seen, gradient.may_hold_stale = (), None, False
                continue
            version = version_of(grad) if type(grad) is Tensor else _version(grad)
            if weakref.ref(grad) is not gradient.seen or gradient.replaced:
                may_be_kept = weakref.ref(grad) is not gradient.seen or gradient.may_hold_stale
                if not self._is_derived(gradient, grad):
                    gradient.clear()
                    gradient.contributions = by_hand = by_hand or (Backward(None, next_serial()),)
                gradient.may_hold_stale = may_be_kept and gradient.last_stale is not None and not is_all_zero(grad)
                gradient.seen, gradient.replaced = weakref.ref(grad), False
                self._by_storage = {}
            elif not gradient.touched and gradient.version == version:
                continue  # unchanged, as nearly always
            elif gradient.touched or gradient.version is not None:
                # An unapplied gradient that is edited, as by clipping, still counts as coming from its backward.
                gradient.is_edited = True
                if not gradient.is_unapplied():
                    gradient.contributions = by_hand = by_hand or (Backward(None, next_serial()),)
                    gradient.may_hold_stale = gradient.last_stale is not None and not is_all_zero(grad)
                elif any(contribution.stale for contribution in gradient.contributions) and is_all_zero(grad):
                    gradient.clear()
            gradient.version, gradient.touched = version, False

    def _is_derived(self, gradient: Gradient, grad: Tensor) -> bool:
        """Return whether a new `.grad` may be computed from an uncleared old one, as by `p.grad.clamp(...)`."""
        contributions, last_step = gradient.contributions, max((owner.used_at for owner in gradient.owners), default=0)
        if not gradient.is_unapplied():
            return False
        if any(backward.stale for backward in contributions):  # also if a framework copies the ranks' average back
            return not is_all_zero(grad)
        if contributions[-1].place is None or self._last_returned > last_step:
            return False
        is_cleared = any(owner.cleared_at > contributions[-1].serial for owner in gradient.owners)
        return contributions[0].serial < last_step and not is_cleared and not is_all_zero(grad)

    def credit(self, backward: Backward, gradients: Iterable[Gradient]) -> None:
        """Record a backward as a contribution to each `.grad` that has changed since it was last examined."""
        extended: dict[tuple[Backward, ...], tuple[Backward, ...]] = {}
        for gradient in gradients:
            grad = gradient.parameter.grad
            if grad is None:
                gradient.contributions, gradient.seen = (), None
                continue
            seen, version = weakref.ref(grad), version_of(grad) if type(grad) is Tensor else _version(grad)
            if seen is not gradient.seen or gradient.version not in (None, version):
                contributions = gradient.contributions
                if contributions not in extended:
                    # The oldest contribution stays: it shows a missing clear.
                    is_full = len(contributions) >= MAX_CONTRIBUTIONS
                    kept = (contributions[0], *contributions[2:]) if is_full else contributions
                    extended[contributions] = kept if backward in contributions else (*kept, backward)
                gradient.contributions, gradient.is_edited = extended[contributions], False
                if gradient.last_stale and any(output is gradient.parameter for output in backward.outputs):
                    gradient.may_hold_stale = True  # `backward(parameters, kept)` adds the given tensors
                for owner in gradient.owners:
                    backward.receivers[owner] = None
                    owner.got_gradient = True
            gradient.seen, gradient.version = seen, version
            gradient.touched = gradient.replaced = False
        self._by_storage, self._parameter_storages = {}, None

    def find_stale(self, backward: Backward) -> bool:
        """Fill `backward.stale` with the parameters that were stepped after a node on their path saved its tensors.

        Return False if the graph is too long to tell.
        """
        seen: set[Node] = set()
        for read in sorted((read for read in backward.reads if read.node is not None), key=lambda read: read.serial):
            for node in nodes_in([read.node], seen):
                leaf = leaf_of(node)
                gradient = None if leaf is None else self.of(leaf)
                if gradient is not None:
                    since = {info for info, at in gradient.updated.items() if read.serial < at < backward.serial}
                    if since:
                        backward.stale[id(leaf)] = read, since
        return max(len(seen), len(backward.reads)) < MAX_NODES

    def note_returned(self, backward: Backward, inputs: Iterable[Any]) -> None:
        """Record that `autograd.grad` returned stale gradients for these inputs, which may be assigned by hand."""
        for gradient in filter(None, (self.of(item) for item in inputs if isinstance(item, Tensor))):
            if id(gradient.parameter) in backward.stale:
                gradient.last_stale = backward

    def note_update(self, step: Step, info: OptimizerInfo, imminent: bool) -> list[Tensor]:
        """Return the parameters that a step may write. It is `imminent` if no closure runs first."""
        changing = []
        for gradient in self.refresh([info]):
            has_grad = gradient.parameter.grad is not None
            if has_grad or info.is_home_made:
                changing.append(gradient.parameter)
            if imminent and has_grad and not info.hides_gradients and (gradient.contributions or not self.tracking):
                gradient.updated[info] = step.serial
        return changing

    def forget_tensors(self, *tensors: Tensor) -> None:
        """Drop our weak reference to any `.grad` among these tensors, since `swap_tensors` refuses one that has any."""
        for gradient in self.refresh() if any(map(weakref.getweakrefcount, tensors)) else ():
            if any(gradient.seen is weakref.ref(tensor) for tensor in tensors):
                gradient.seen, gradient.contributions = None, ()
        self._by_storage, self._parameter_storages = {}, None

    def accept_versions(self, gradients: Iterable[Gradient]) -> None:
        """Keep what a clip or a step did to these gradients, such as weight decay, from counting as an edit by hand."""
        for gradient in gradients:
            gradient.version, gradient.touched = None, False

    def on_write(self, target: Tensor, key: int, operation: str, args: Sequence[Any]) -> None:
        """Record a write to the storage `key` in each `.grad` that it overlaps."""
        index = self._grads_by_storage()
        by_offset = index.get(key)
        if by_offset is None:
            return
        start, size = _extent(target)
        effect = _effect(operation, args)
        hit = by_offset.get(start, [])
        if not hit or any(gradient.parameter.numel() != size for gradient in hit):
            hit = [gradient for offset, group in by_offset.items() if offset < start + size for gradient in group]
        for gradient in hit:
            grad = gradient.parameter.grad
            if grad is None or storage_key(grad) != key:
                continue
            first, length = _extent(grad)
            if first + length <= start:
                continue
            if gradient.last_stale and (effect == "replace" or _may_add_gradient(operation, args, gradient.parameter)):
                # A framework copies into `.grad` to average it over the ranks, and keeps no old gradient.
                gradient.may_hold_stale |= is_called_by_user()
            if not effect or first < start or first + length > start + size:
                gradient.touched = True
            elif effect == "replace":
                gradient.replaced = True
            else:
                gradient.clear()
                gradient.seen, gradient.version = weakref.ref(grad), None
                gradient.touched = gradient.replaced = False
        if operation == "data":
            for gradient in by_offset.pop(start, []):
                _add_to(index, gradient, args[1] if gradient.parameter.grad is target else target)

    def _grads_by_storage(self) -> _ByStorage:
        """Index this thread's gradients. A thread that does not train gets none, since reading `.grad` could crash."""
        index = self._by_storage.get(threading.get_ident())
        if index is None:
            index = self._by_storage[threading.get_ident()] = {}
            thread = self._running.training_thread()
            for gradient in self.refresh(it for it in self.mine() if thread in (it.thread, *self._training_threads)):
                grad = gradient.parameter.grad
                if grad is not None:
                    _add_to(index, gradient, grad)
        return index


def _may_add_gradient(operation: str, args: Sequence[Any], parameter: Tensor) -> bool:
    """Return whether a write to `.grad` may bring in another gradient, unlike clipping, masking or weight decay."""
    if operation == EXPOSURE or _ONLY_SCALING.search(operation):  # NumPy gets a gradient to log it
        return False
    operands = [item for arg in args[1:] for item in (arg if type(arg) in (list, tuple) else [arg])]
    values = (item for item in operands if isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex()))
    # With no operand to see, they are given by keyword.
    return not operands or any(storage_key(item) != storage_key(parameter) for item in values)


def _add_to(index: _ByStorage, gradient: Gradient, grad: Tensor) -> None:
    group = index.setdefault(storage_key(grad), {}).setdefault(_extent(grad)[0], [])
    if gradient not in group:
        group.append(gradient)


def _version(grad: Tensor) -> int:
    """Return the version of a DTensor gradient, counting its local part, to which FSDP2 adds directly."""
    return version_of(grad) + version_of(local_part(grad))


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Return a tensor's storage offset and its number of elements."""
    try:
        return int(tensor.storage_offset()), tensor.numel()
    except RuntimeError:
        return 0, tensor.numel()


def _effect(operation: str, args: Sequence[Any]) -> str | None:
    """Return what a write does to a gradient: "clear", "replace", or None for an edit that keeps some of it."""
    with_zero = len(args) > 1 and type(args[-1]) in (int, float) and args[-1] == 0
    if operation == "__setitem__":
        whole = args[1] is Ellipsis or (type(args[1]) is slice and args[1] == slice(None))
        return None if not whole else "clear" if with_zero else "replace"
    if operation in _ZEROING or (operation in _ZEROING_WITH_ZERO and with_zero):
        return "clear"
    return "replace" if operation in _REPLACING else None
