"""A clear throws away the earlier micro-batches of an accumulation."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Iterable, Iterator

from gradsafe_plugins._torch.tensors import version_of
from gradsafe_plugins.heap import functions_behind, instances_of, locals_of
from gradsafe_plugins.ledger.events import Backward, Clip, Step
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.ledger.places import is_user_file, line_of, user_frames
from gradsafe_plugins.ledger.replicas import Replicas
from gradsafe_plugins.ledger.statements import statement_at
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, cleared_after_steps, position_of

_LEAST_LOST = 3  # backwards, over steps that each lose equally many; a bad batch is skipped now and then
_MAX_SITES = 8  # each costs a search of the heap
_CALL_DEPTH = 2
_discarded, _history = operator.attrgetter("discarded"), operator.attrgetter("discarded", "shares")
# A home-made optimizer or Function reads `.grad` under these names, which says nothing of the loop.
_OF_EVERY_LOOP = frozenset({"step", "zero_grad", "backward", "forward", "__init__", "unscale_", "clip_grad_norm_"})


class GradientDiscarded(Rule):
    """Looks for a cleared share of the loss that a step applies. Where no accumulation is declared, it needs more."""

    name = "gradient-discarded"

    def __init__(self, ledger: Ledger, replicas: Replicas) -> None:
        super().__init__(ledger, replicas)
        self._is_read: dict[object, bool] = {}  # by call site that has lost gradient: whether it may have had a use
        self._versions: weakref.WeakKeyDictionary[Backward, int] = weakref.WeakKeyDictionary()  # of its weights
        # For each optimizer: how many backwards its last step lost, and how many steps in a row did.
        self._streaks: weakref.WeakKeyDictionary[OptimizerInfo, tuple[int, int]] = weakref.WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        site = backward.identity
        if not now.checks_order or now.accumulation_start < backward.iteration or len(self._is_read) > _MAX_SITES:
            return ()
        if site not in self._is_read and any(map(_lost, backward.receivers)):
            self._is_read[site] = backward.retains_graph or _may_be_read()
        if self._is_read.get(site) is False:
            self._versions[backward] = _versions(backward)
        return ()

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        if not now.checks_order:
            return
        if now.accumulation_start < step.iteration:
            began, before = now.accumulation_serial, step.iteration
            lost = [share for share in _lost(optimizer) if share.serial > began and share.iteration < before]
        else:
            lost = self._lost_as_a_habit(optimizer) if self._is_read else []
        if lost:
            yield Alarm(
                self,
                optimizer.last_clear or step.place,
                "a clear threw away the gradient that {stepped} had accumulated from earlier micro-batches",
                "clear right after `{stepped}.step()`, not before the backward",
                {"stepped": optimizer},
                backward=lost[0],
                since=lost[0].serial,
            )

    def _lost_as_a_habit(self, optimizer: OptimizerInfo) -> list[Backward]:
        lost = _lost(optimizer)
        is_used = any(share.applied or self._is_read.get(share.identity, True) for share in lost)
        have_moved = len({self._versions.get(share) for share in (*lost, *optimizer.fresh_backwards())} - {None}) > 1
        if not lost or is_used or have_moved or _was_looked_at(optimizer, lost):
            self._streaks.pop(optimizer, None)
            return []
        before, steps = self._streaks.get(optimizer, (0, 0))
        steps = steps + 1 if before == len(lost) else 1
        self._streaks[optimizer] = len(lost), steps
        return lost if steps > 1 and steps * len(lost) >= _LEAST_LOST else []

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        if position_of("culprit", actual) is None:
            return []
        return cleared_after_steps([item for item in actual if item.role != "culprit"], names["stepped"], "moved here")


def _lost(optimizer: OptimizerInfo) -> list[Backward]:
    """Oldest first. Only the loss that is applied counts: clearing what another loss left behind is right."""
    lost: set[Backward] = set()
    for discarded, shares in set(map(_history, filter(_discarded, optimizer.gradients))):
        applied = {share.identity for share in optimizer.fresh(shares) if share.place is not None}
        lost.update(share for share in discarded if share.identity in applied)
    return sorted(lost, key=lambda share: share.serial)


def _may_be_read() -> bool:
    """Whether the functions around this backward, or those that they name, mention `grad`: as in an attack, or SAM."""
    frames = list(itertools.islice(user_frames(), 2))
    names = {name for frame in frames for name in _names_in(frame.f_code)}
    modules = {name for frame in frames for name in _modules_known_to(frame)}
    by_name: dict[str, list[CodeType]] = {}
    for function in () if "grad" in names else _functions_near(frames, modules):
        module = function.__globals__.get("__name__")
        if module in modules and is_user_file(function.__code__.co_filename, module):
            by_name.setdefault(function.__name__, []).append(function.__code__)
    for _ in range(_CALL_DEPTH):
        names |= {
            inner for name in names - _OF_EVERY_LOOP for code in by_name.get(name, ()) for inner in _names_in(code)
        }
    return "grad" in names


def _functions_near(frames: list[FrameType], modules: set[str]) -> set[FunctionType]:
    """The heap has those that no variable leads to, and the variables those that `gc.freeze()` hides."""
    loaded = (module for module in map(sys.modules.get, modules) if type(module) is ModuleType)
    scopes = [*map(locals_of, frames), *(frame.f_globals for frame in frames), *map(vars, loaded)]
    return {*instances_of(FunctionType), *functions_behind(value for scope in scopes for value in list(scope.values()))}


def _modules_known_to(frame: FrameType) -> Iterator[str]:
    """Its own, and those that its variables come from."""
    yield str(frame.f_globals.get("__name__"))
    for value in (*list(frame.f_globals.values()), *locals_of(frame).values()):
        kind = type(value)
        source = value if kind is FunctionType or kind is type else kind
        yield str(vars(value).get("__name__") if kind is ModuleType else getattr(source, "__module__", ""))


def _names_in(code: CodeType) -> set[str]:
    """Also in its comprehensions."""
    inner = (item for item in code.co_consts if isinstance(item, CodeType) and item.co_name.startswith("<"))
    return set(code.co_names).union(*map(_names_in, inner))


def _versions(backward: Backward) -> int:
    return sum(version_of(item.parameter) for info in backward.receivers for item in info.gradients)


def _was_looked_at(optimizer: OptimizerInfo, lost: list[Backward]) -> bool:
    """A clip returns the norm, by which a batch may be turned down; and an edit may put the lost gradient back."""
    kept = min(share.serial for share in optimizer.fresh_backwards())
    is_measured = any(lost[0].serial < clip.serial < kept and _is_result_used(clip) for clip in optimizer.clips)
    is_unscaled = optimizer.unscaled_at > kept
    return is_measured or (not is_unscaled and any(gradient.is_edited for gradient in optimizer.gradients))


def _is_result_used(clip: Clip) -> bool:
    line = line_of(clip.place)
    statement = line and statement_at(*line)
    return not (statement and statement.is_call_of("clip"))


RULE = GradientDiscarded
