"""Whose gradient lies in each parameter's `.grad`, told from identities and versions without reading values."""

from __future__ import annotations

import operator
import weakref
from typing import Any, Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradsafe_plugins.observe.events import Backward, OptimizerInfo, next_serial
from gradsafe_plugins.observe.sites import Place
from gradsafe_plugins.observe.tensors import is_all_zero, storage_key

_ZEROING = {"zero_", "_foreach_zero_"}
_ZEROING_WITH_ZERO = {"fill_", "mul_", "__imul__", "_foreach_mul_"}
_REPLACING = {"copy_", "_foreach_copy_", "fill_", "out=", "data"}
# An optimizer may clear inside its own step, so these are watched even there.
CLEARING_OPERATIONS = {*_ZEROING, "fill_", "__setitem__"}
GRADIENT_OPERATIONS = {*CLEARING_OPERATIONS, *_ZEROING_WITH_ZERO, *_REPLACING}
_MAX_SHARES = 32
_parameter_of = operator.attrgetter("parameter")


class Gradient:
    """One parameter's `.grad` as last seen."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.owners: list[OptimizerInfo] = []
        self.shares: tuple[Backward, ...] = ()  # oldest first; empty when cleared
        self.discarded: tuple[Backward, ...] = ()  # cleared before any step applied them
        self.offered: Backward | None = None  # an autograd.grad over a stale graph, whose result may be assigned here
        self.updated: dict[OptimizerInfo, int] = {}  # when each owner last moved it, if a graph was waiting
        self.seen: weakref.ref[Tensor] | None = None  # only ever compared: torch 1.10 can crash on a dereference
        self.version: int | None = None  # None: the next version is explained already
        self.touched = False
        self.replaced = False

    def fresh_for(self, optimizer: OptimizerInfo) -> tuple[Backward, ...]:
        return optimizer.fresh(self.shares)

    def is_unapplied(self) -> bool:
        if not self.shares:
            return False
        newest = self.shares[-1].serial
        for owner in self.owners:  # noqa: SIM110  (this runs for each parameter of each step)
            if newest < owner.judged_at:
                return False
        return True

    def clear(self) -> None:
        if self.is_unapplied():
            self.discarded = (*self.discarded, *self.shares)[-_MAX_SHARES:]
        self.shares = ()


class Gradients:
    def __init__(self) -> None:
        self.tracking = False
        self.optimizers: dict[int, OptimizerInfo] = {}
        self.last_returned = 0  # serial of the last autograd.grad, whose result may be assigned by hand
        self._count = 0
        self._by_parameter: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
        self._by_storage: dict[int, dict[int, list[Gradient]]] | None = None  # of `.grad`, then by offset
        self._parameters_by_storage: weakref.WeakValueDictionary[int, Gradient] | None = None

    def info(self, optimizer: Optimizer, created: Place | None = None) -> OptimizerInfo:
        key = id(optimizer)
        if key not in self.optimizers:
            self._count += 1
            reference = weakref.ref(optimizer, lambda _: self._release(key))
            self.optimizers[key] = OptimizerInfo(reference, type(optimizer).__name__, self._count, created)
        return self.optimizers[key]

    def behind(self, wrapper: Any) -> OptimizerInfo | None:
        """The known optimizer that `wrapper` is, or shares its parameter groups with."""
        if id(wrapper) in self.optimizers:
            return self.optimizers[id(wrapper)]
        groups = getattr(wrapper, "param_groups", None)
        known = list(self.optimizers.values())
        return next((info for info in known if getattr(info.optimizer(), "param_groups", ()) is groups), None)

    def _release(self, key: int) -> None:
        info = self.optimizers.pop(key)
        self._disown(info)
        self._by_storage = None

    def _disown(self, info: OptimizerInfo) -> None:
        for gradient in info.gradients:
            gradient.owners = [owner for owner in gradient.owners if owner is not info]
        info.gradients = []

    def awaits_a_step(self) -> bool:
        """Whether the program has set up an optimizer whose turn has not come yet."""
        waiting = [
            info
            for info in list(self.optimizers.values())
            if info.last_step is None and not info.got_gradient and (info.created or info.last_clear)
        ]
        return any(
            gradient.parameter.requires_grad and all(owner.last_step is None for owner in gradient.owners)
            for gradient in self.refresh(waiting)
        )

    def of(self, parameter: Tensor) -> Gradient | None:
        return self._by_parameter.get(id(parameter))

    def parameter_in(self, key: int) -> Tensor | None:
        if self._parameters_by_storage is None:
            self._parameters_by_storage = weakref.WeakValueDictionary(
                {storage_key(gradient.parameter): gradient for gradient in self.refresh()}
            )
        gradient = self._parameters_by_storage.get(key)
        return gradient.parameter if gradient else None

    def refresh(self, optimizers: Iterable[OptimizerInfo] | None = None) -> list[Gradient]:
        """Follow added parameter groups, and return the gradients of these optimizers, or of all."""
        everything = []
        for info in list(self.optimizers.values()) if optimizers is None else optimizers:
            parameters, known = info.parameters(), map(_parameter_of, info.gradients)
            if len(parameters) != len(info.gradients) or not all(map(operator.is_, parameters, known)):
                gradients = [self._by_parameter.setdefault(id(item), Gradient(item)) for item in parameters]
                self._disown(info)
                info.gradients = gradients
                for gradient in gradients:
                    gradient.owners.append(info)
                self._parameters_by_storage = None
            everything += info.gradients
        return everything

    def track(self, tracking: bool) -> None:
        if self.tracking and not tracking:
            for gradient in list(self._by_parameter.values()):
                gradient.shares = gradient.discarded = ()
                gradient.seen = gradient.offered = None
        self.tracking = tracking
        self._by_storage = None

    def note_changes_by_hand(self, gradients: Iterable[Gradient]) -> None:
        """Account for whatever happened since the last look, outside any backward."""
        by_hand = (Backward(None, next_serial()),)
        for gradient in gradients:
            grad = gradient.parameter.grad
            if grad is None:
                if gradient.seen is not None:
                    gradient.clear()
                    gradient.seen = None
                continue
            if weakref.ref(grad) is not gradient.seen or gradient.replaced:
                if not self._is_derived(gradient, grad):
                    gradient.clear()
                    gradient.shares = by_hand
                gradient.seen, gradient.replaced = weakref.ref(grad), False
                self._by_storage = None
            elif gradient.touched or gradient.version not in (None, grad._version):
                # Fresh gradient that is edited, as by clipping, is still its backward's.
                if not gradient.is_unapplied():
                    gradient.shares = by_hand
                elif any(share.stale for share in gradient.shares) and is_all_zero(grad):
                    gradient.clear()
            gradient.version, gradient.touched = grad._version, False

    def _is_derived(self, gradient: Gradient, grad: Tensor) -> bool:
        """Whether a replacement, as in `p.grad = p.grad.clamp(...)`, would otherwise hide a fault."""
        shares, last_step = gradient.shares, max((owner.judged_at for owner in gradient.owners), default=0)
        if not gradient.is_unapplied() or shares[-1].place is None or self.last_returned > last_step:
            return False
        # What passed through on its way to another optimizer may well be overwritten on purpose.
        faulty = shares[0].serial < last_step or (shares[-1].stale and len(shares[-1].receivers) == 1)
        return bool(faulty) and not is_all_zero(grad)

    def credit(self, backward: Backward, gradients: Iterable[Gradient]) -> None:
        """Every change since the last look is this backward's."""
        extended: dict[tuple[Backward, ...], tuple[Backward, ...]] = {}
        for gradient in gradients:
            grad = gradient.parameter.grad
            if grad is None:
                gradient.shares, gradient.seen = (), None
                continue
            seen, version = weakref.ref(grad), grad._version
            if seen is not gradient.seen or gradient.version not in (None, version):
                shares = gradient.shares
                if shares not in extended:
                    # The oldest share stays: it shows a missing clear.
                    kept = shares if len(shares) < _MAX_SHARES else (shares[0], *shares[2:])
                    extended[shares] = kept if backward in shares else (*kept, backward)
                gradient.shares = extended[shares]
                for owner in gradient.owners:
                    backward.receivers[owner] = None
                    owner.got_gradient = True
            gradient.seen, gradient.version = seen, version
            gradient.touched = gradient.replaced = False
        self._by_storage = self._parameters_by_storage = None

    def accept_versions(self, gradients: Iterable[Gradient]) -> None:
        """What a step does to its gradient, such as adding weight decay, makes it no fresher."""
        for gradient in gradients:
            grad = gradient.parameter.grad
            if grad is not None and weakref.ref(grad) is gradient.seen:
                gradient.version, gradient.touched = grad._version, False

    def on_write(self, target: Tensor, key: int, operation: str, args: Sequence[Any]) -> None:
        if self._by_storage is None:
            self._by_storage = self._index_grads()
        by_offset = self._by_storage.get(key)
        if by_offset is None:
            return
        start, size = _extent(target)
        effect = _effect(operation, args)
        hit = by_offset.get(start, [])
        if not hit or any(_size_of_grad(gradient) != size for gradient in hit):
            hit = [gradient for offset, group in by_offset.items() if offset < start + size for gradient in group]
        for gradient in hit:
            grad = gradient.parameter.grad
            if grad is None:
                continue
            first, length = _extent(grad)
            if first + length <= start:
                continue
            if not effect or first < start or first + length > start + size:
                gradient.touched = True
            elif effect == "replace":
                gradient.replaced = True
            else:
                gradient.clear()
                gradient.seen, gradient.version = weakref.ref(grad), None
                gradient.touched = gradient.replaced = False
        if operation == "data":
            self._by_storage = None

    def _index_grads(self) -> dict[int, dict[int, list[Gradient]]]:
        index: dict[int, dict[int, list[Gradient]]] = {}
        for gradient in list(self._by_parameter.values()):
            grad = gradient.parameter.grad
            if grad is not None:
                index.setdefault(storage_key(grad), {}).setdefault(_extent(grad)[0], []).append(gradient)
        return index


def _extent(tensor: Tensor) -> tuple[int, int]:
    try:
        return int(tensor.storage_offset()), tensor.numel()
    except RuntimeError:
        return 0, tensor.numel()


def _size_of_grad(gradient: Gradient) -> int:
    return gradient.parameter.numel()


def _effect(operation: str, args: Sequence[Any]) -> str | None:
    """ "clear", "replace", or None for an edit that keeps something of the old values."""
    with_zero = len(args) > 1 and type(args[-1]) in (int, float) and args[-1] == 0
    if operation == "__setitem__":
        whole = args[1] is Ellipsis or (type(args[1]) is slice and args[1] == slice(None))
        return None if not whole else "clear" if with_zero else "replace"
    if operation in _ZEROING or (operation in _ZEROING_WITH_ZERO and with_zero):
        return "clear"
    return "replace" if operation in _REPLACING else None
