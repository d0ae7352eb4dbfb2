"""DDP waited for the gradient of a parameter that the loss did not reach, and refused the next forward."""

from __future__ import annotations

import ast
from types import CodeType, FunctionType
from typing import Collection, Iterable, Iterator, NamedTuple

from torch import nn

from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.modules import parameters_in
from gradsafe_plugins.loop.registration import full_name, largest_parts
from gradsafe_plugins.rules.refusals import refusal_in
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, listed
from gradsafe_plugins.source import statements
from gradsafe_plugins.source.bytecode import ATTRIBUTE_LOADS, code_of, instructions_of, variables_loaded
from gradsafe_plugins.source.module_calls import call_of
from gradsafe_plugins.source.module_changes import lines_that_froze
from gradsafe_plugins.source.places import Place, line_of, module_of, place_at, where
from gradsafe_plugins.source.scopes import Scope

_ERROR = "Expected to have finished reduction"
_IN_LIGHTNINGS_WORDS = "has parameters that were not used in producing the loss"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_FIND_UNUSED = "`find_unused_parameters=True`"
_FREEZE = "freeze it with `requires_grad_(False)` before DDP wraps the model, or remove it"
_IF_SOMETIMES = f"{_FIND_UNUSED} is right only if some batches or ranks do train it; it searches the graph at each step"


class _Cause(NamedTuple):
    """What is known of a part that got no gradient, and what to do."""

    fact: str
    advice: str


_UNUSED = _Cause(
    "this line computes its result, which never reaches the loss",
    f"if the loss should use that result, add it. If not, {_FREEZE}. {_IF_SOMETIMES}",
)
_CHECKPOINT = _Cause(
    "it runs in this reentrant checkpoint, none of whose inputs needs gradient",
    f"pass `use_reentrant=False` to the checkpoint. {_FIND_UNUSED} would only hide that it is not trained",
)
_UNSEEN = _Cause(
    "it was not seen to build a graph, so it may never run, or only under `no_grad`",
    f"if it is never trained, {_FREEZE}. {_IF_SOMETIMES}",
)
_UNKNOWN = _Cause("the loss did not depend on it", _UNSEEN.advice)
_CONDITIONAL = _Cause(
    "this line uses it only under a condition, or by an index",
    f"if that differs between batches or ranks, pass {_FIND_UNUSED} to DDP. If it is never used, {_FREEZE}",
)
_SOMETIMES = _Cause(
    "it got one in earlier iterations, so only some train it",
    f"pass {_FIND_UNUSED} to DDP, and leave `static_graph` off. If it is not trained again from here on, you can "
    "instead freeze it, delete the wrapper and wrap the model again",
)
_IN_TURN = _Cause(
    "it has an optimizer of its own, and the last backward trained only the rest of the model",
    f"if the parts train in turn, as a GAN's do, wrap each in a DDP of its own, or pass {_FIND_UNUSED} (in Lightning, "
    '`strategy="ddp_find_unused_parameters_true"`). If one backward should train all, make the loss use its result',
)
_CHANGED = _Cause(
    "it was {} after DDP wrapped the model",
    "make that change before wrapping, or delete the wrapper and wrap the model again after it. "
    f"Only for a part that is frozen now and then is {_FIND_UNUSED} right; it does not average a new or a cast one",
)
_SEARCHED = (
    f"{_FIND_UNUSED} is on, but DDP still waits for all that the outputs of `forward` depend on. Compute the loss from "
    "those outputs, not from a tensor that is kept elsewhere, and give `backward` no `inputs` that leave this part out"
)
_NAMELESS = "DDP waits for the gradient of some parameters, and gradsafe cannot tell which"


class ReductionUnfinished(Rule):
    """Explains the error from the reducer and the log of operations. It does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        refusal = refusal_in(error, f"{_ERROR}|{_IN_LIGHTNINGS_WORDS}")
        failures = [] if refusal is None else self.replicas.failures(_ERROR)
        if refusal is None or not failures:
            return
        wrapper, indices = max(failures, key=lambda failure: failure[0] in refusal.variables(ddp.Wrapper))
        recent = [backward for _, backward in self.loop.origins.recent if backward.accumulates]
        last = [backward for backward in recent if backward.iteration == recent[-1].iteration]
        by_line: dict[object, tuple[Place | None, dict[_Cause, list[str]]]] = {}
        for path, place, cause in self._parts(wrapper, indices, recent, Scope.of_frames(refusal.passed)):
            name = full_name(wrapper.module, path, self.loop.wiring.name_of)
            by_line.setdefault(line_of(place), (place, {}))[1].setdefault(cause, []).append(name)
        for place, causes in by_line.values() or [(None, {})]:
            facts = [f"DDP waits for the gradient of {listed(names, 8)}: {it.fact}" for it, names in causes.items()]
            cause = next(iter(causes), _UNKNOWN)
            yield Fault(
                self,
                place,
                "\n".join(facts) or _NAMELESS,
                _SEARCHED if wrapper.find_unused_parameters and cause.advice is not _CHANGED.advice else cause.advice,
                backward=last[-1] if len({backward.identity for backward in last}) == 1 else None,
                stops=True,
                stock_raises=True,
            )

    def _parts(
        self, wrapper: ddp.Wrapper, indices: list[int], recent: list[Backward], scopes: list[Scope]
    ) -> Iterator[tuple[str, Place | None, _Cause]]:
        registration = self.replicas.registration_of(wrapper)
        keys, model = registration.keys_at(indices), wrapper.module
        ever_ready = {key for key, time in zip(registration.keys, ddp.ready_times(wrapper)) if time}
        present = {id(parameter): parameter for parameter in parameters_in(model)}
        forwards = _Forwards(model, self.loop.origins.operations(), recent)
        served = self._optimizers_of(set(registration.keys).difference(keys))
        for path, members in largest_parts(keys, registration.names).items():
            change = registration.change_to(members[0], present.get(members[0]))
            checkpoints = (place for held, place, _ in self.loop.wiring.checkpointed() if _lies_in(members, held))
            if change:
                lines = lines_that_froze(members, scopes) if change == "frozen" else []
                place = lines[0].place if len(lines) == 1 else None
                yield path, place, _Cause(_CHANGED.fact.format(change), _CHANGED.advice)
                continue
            place, cause = forwards.explain(path)
            owners = self._optimizers_of(members)
            if ever_ready.issuperset(members):
                cause = _SOMETIMES
            elif cause is not _UNUSED and (checkpoint := next(checkpoints, None)):
                place, cause = checkpoint, _CHECKPOINT
            else:
                cut = statements.cut_after(place) if place and cause is _UNUSED else None
                if owners and served and owners.isdisjoint(served) and cause in (_UNUSED, _CONDITIONAL):
                    cause = _IN_TURN  # its result may well be used, if it was frozen meanwhile
                if cut:
                    cause = _Cause(f"{cause.fact} (see {where(cut)}, which cuts the graph)", cause.advice)
            yield path, place, cause

    def _optimizers_of(self, keys: Iterable[int]) -> set[object]:
        return {
            owner for gradient in filter(None, map(self.gradients.by_parameter.get, keys)) for owner in gradient.owners
        }


class _Forwards:
    """What the watched forwards of one model have run. Modules are not hooked, so only their saved tensors show it."""

    def __init__(self, model: nn.Module, operations: Iterable[tuple[int, Place]], recent: list[Backward]) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        inside = set(map(id, self._modules.values()))
        earlier = (item for item in operations if not recent or item[0] <= recent[-1].serial)  # not a later forward's
        own = sorted((item for item in earlier if id(module_of(item[1])) in inside), key=lambda item: -item[0])
        self._places = [place for _, place in own]  # the latest first
        since = [backward for backward in recent if own and backward.serial > own[0][0]]
        # A backward that retains its graph leaves no log.
        self._saw_last = bool(since) and all(
            it.iteration == since[-1].iteration and not it.retains_graph for it in since
        )

    def explain(self, path: str) -> tuple[Place | None, _Cause]:
        """Return the line that uses the module or the parameter at this path, if it is known."""
        module = self._modules.get(path)
        place = None if module is None else call_of(module, self._places)
        if place is not None:
            return place, _UNUSED
        held = path
        while isinstance(self._modules.get(owner := held.rpartition(".")[0]), _CONTAINERS) and owner:
            held = owner
        holder, attribute = self._modules.get(owner), held.rpartition(".")[2]
        members = (value for kind in type(holder).__mro__ for value in vars(kind).values())
        methods = {code for value in members if type(value) is FunctionType and (code := code_of(value))}
        ran = {code_of(getattr(holder, "forward", None)), *(code for it in self._places for code, _ in it[0])}
        place = _only_line(ATTRIBUTE_LOADS, attribute, methods & ran)
        line = line_of(place)
        statement = line and statements.statement_at(*line)
        if statement:
            if held != path or any(isinstance(part, ast.IfExp) for part in statement.parts):
                return place, _CONDITIONAL
            if line in map(line_of, self._places):
                return place, _UNUSED
            if statement.branch or _follows_a_return(statement):
                return place, _CONDITIONAL
        cause = _UNSEEN if self._saw_last and module is not None else _UNKNOWN
        if place is None and (place := _only_line(("STORE_ATTR",), attribute, methods)):
            cause = _Cause(f"this line puts it in the model, but {cause.fact}", cause.advice)
        return place, cause


def _only_line(opnames: Collection[str], attribute: str, methods: Iterable[CodeType]) -> Place | None:
    """Find the one line that uses this attribute of `self` in that way. One that assigns a constant does not count."""
    uses = [
        place_at(code, step.offset)
        for code, steps in ((code, instructions_of(code)) for code in methods)
        for value, owner, step in zip([*steps[:1], *steps], steps, steps[1:])
        if step.opname in opnames and step.argval == attribute and variables_loaded(owner)[-1:] == code.co_varnames[:1]
        if "CONST" not in value.opname or step.opname in ATTRIBUTE_LOADS
    ]
    return uses[0] if len(set(map(line_of, uses))) == 1 and uses[0][0] else None


def _follows_a_return(statement: statements.Statement) -> bool:
    earlier = statement.neighbours[: statement.neighbours.index(statement)]
    return any(item.function is statement.function and isinstance(item.node, ast.Return) for item in earlier)


def _lies_in(keys: list[int], module: nn.Module) -> bool:
    return set(map(id, parameters_in(module))).issuperset(keys)
