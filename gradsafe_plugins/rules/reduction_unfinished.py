"""The rule `reduction-unfinished` explains DDP's error "Expected to have finished reduction in the prior iteration"."""

from __future__ import annotations

import ast
from types import CodeType, FunctionType
from typing import Collection, Iterable, Iterator

from torch import nn

from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.modules import parameters_in
from gradsafe_plugins.loop.registration import full_name, largest_parts
from gradsafe_plugins.rules.rule import Backward, Faults, Rule, listed
from gradsafe_plugins.rules.torch_errors import RaisedFault, find_error
from gradsafe_plugins.source import statements
from gradsafe_plugins.source.bytecode import ATTRIBUTE_LOADS, code_of, instructions_of, variables_loaded
from gradsafe_plugins.source.module_calls import call_of
from gradsafe_plugins.source.module_changes import lines_that_froze
from gradsafe_plugins.source.places import Place, line_of, module_of, place_at, where
from gradsafe_plugins.source.scopes import Scope

_ERROR = "Expected to have finished reduction"
_LIGHTNINGS_ERROR = "has parameters that were not used in producing the loss"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_FIND_UNUSED = "`find_unused_parameters=True`"
_FREEZE = "freeze it with `requires_grad_(False)` before DDP wraps the model, or remove it"
_IF_SOMETIMES = f"{_FIND_UNUSED} is right only if some batches or ranks do train it; it searches the graph at each step"
_IF_CHANGED = (
    "make that change before wrapping, or delete the DDP object and wrap the model again after it. "
    f"{_FIND_UNUSED} is right only for a part that is frozen now and then; it does not average a new or a cast one"
)
_IF_SEARCHED = (
    f"{_FIND_UNUSED} is on, but DDP still waits for all that the outputs of `forward` depend on. Compute the loss from "
    "those outputs, not from a tensor that is kept elsewhere, and give `backward` no `inputs` that leave this part out"
)
_NAMELESS = "DDP waits for the gradient of some parameters, and gradsafe cannot tell which"
# Each of these is a cause and its advice.
_UNUSED = (
    "this line computes its result, which never reaches the loss",
    f"if the loss should use that result, add it. If not, {_FREEZE}. {_IF_SOMETIMES}",
)
_CHECKPOINT = (
    "it runs in this reentrant checkpoint, none of whose inputs requires grad",
    f"pass `use_reentrant=False` to the checkpoint. {_FIND_UNUSED} would only hide that it is not trained",
)
_UNKNOWN = "the loss did not depend on it", f"if it is never trained, {_FREEZE}. {_IF_SOMETIMES}"
_UNSEEN = "it was not seen to build a graph, so it may never run, or only under `no_grad`", _UNKNOWN[1]
_CONDITIONAL = (
    "this line uses it only under a condition, or by an index",
    f"if that differs between batches or ranks, pass {_FIND_UNUSED} to DDP. If it is never used, {_FREEZE}",
)
_SOMETIMES = (
    "it got a gradient in earlier iterations, so only some iterations train it",
    f"pass {_FIND_UNUSED} to DDP, and leave `static_graph` off. If it is not trained again from here on, you can "
    "instead freeze it, delete the DDP object and wrap the model again",
)
_IN_TURN = (
    "it has an optimizer of its own, and the last backward trained only the rest of the model",
    f"if the parts train in turn, as a GAN's do, wrap each in a DDP of its own, or pass {_FIND_UNUSED} (in Lightning, "
    '`strategy="ddp_find_unused_parameters_true"`). If one backward should train all, make the loss use its result',
)


class ReductionUnfinished(Rule):
    """This rule asks DDP's reducer which gradients it lacks, and does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        raised = find_error(error, f"{_ERROR}|{_LIGHTNINGS_ERROR}")
        if raised is None or not (failures := self.replicas.failures(_ERROR)):
            return
        wrapper, indices = max(failures, key=lambda failure: failure[0] in raised.variables(ddp.Wrapper))
        recent = [backward for _, backward in self.loop.origins.recent if backward.accumulates]
        last = [backward for backward in recent if backward.iteration == recent[-1].iteration]
        backward = last[-1] if len({backward.identity for backward in last}) == 1 else None
        by_line: dict[object, tuple[Place | None, dict[tuple[str, str], list[str]]]] = {}
        for path, place, texts in self._parts(wrapper, indices, recent, raised.scopes()):
            name = full_name(wrapper.module, path, self.loop.wiring.name_of)
            by_line.setdefault(line_of(place), (place, {}))[1].setdefault(texts, []).append(name)
        for place, causes in by_line.values() or [(None, {})]:
            facts = [f"DDP waits for the gradient of {listed(names, 8)}: {it[0]}" for it, names in causes.items()]
            _, advice = next(iter(causes), _UNKNOWN)
            advice = _IF_SEARCHED if wrapper.find_unused_parameters and advice != _IF_CHANGED else advice
            yield RaisedFault(self, place, "\n".join(facts) or _NAMELESS, advice, backward=backward)

    def _parts(
        self, wrapper: ddp.Wrapper, indices: list[int], recent: list[Backward], scopes: list[Scope]
    ) -> Iterator[tuple[str, Place | None, tuple[str, str]]]:
        """Yield the path of each module or parameter that got no gradient, with its line, its cause and its advice."""
        registration = self.replicas.registration_of(wrapper)
        keys, model = registration.keys_at(indices), wrapper.module
        ever_ready = {key for key, time in zip(registration.keys, ddp.ready_times(wrapper)) if time}
        present = {id(parameter): parameter for parameter in parameters_in(model)}
        forwards = _Forwards(model, self.loop.origins.operations(), recent)
        trained = self._optimizers_of(set(registration.keys).difference(keys))
        checkpoints = [(set(map(id, parameters_in(held))), place) for held, place, _ in self.loop.wiring.checkpointed()]
        for path, part in largest_parts(keys, registration.names).items():
            if change := registration.change_to(part[0], present.get(part[0])):
                lines = lines_that_froze(part, scopes) if change == "frozen" else []
                place = lines[0].place if len(lines) == 1 else None
                yield path, place, (f"it was {change} after DDP wrapped the model", _IF_CHANGED)
                continue
            place, texts = forwards.explain(path)
            if ever_ready.issuperset(part):
                texts = _SOMETIMES
            elif texts is not _UNUSED and (around := [line for held, line in checkpoints if held.issuperset(part)]):
                place, texts = around[0], _CHECKPOINT
            else:
                cut = statements.cut_after(place) if place and texts is _UNUSED else None
                owners = self._optimizers_of(part)
                if owners and trained and owners.isdisjoint(trained) and texts in (_UNUSED, _CONDITIONAL):
                    texts = _IN_TURN  # its result may well be used, if it was frozen meanwhile
                if cut:
                    texts = f"{texts[0]} (see {where(cut)}, which cuts the graph)", texts[1]
            yield path, place, texts

    def _optimizers_of(self, keys: Iterable[int]) -> set[object]:
        gradients = filter(None, map(self.gradients.by_parameter.get, keys))
        return {owner for gradient in gradients for owner in gradient.owners}


class _Forwards:
    """This knows which lines the fully checked forwards of one model ran, as far as their saved tensors show it."""

    def __init__(self, model: nn.Module, operations: Iterable[tuple[int, Place]], recent: list[Backward]) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        inside = set(map(id, self._modules.values()))
        earlier = (item for item in operations if not recent or item[0] <= recent[-1].serial)  # skip newer forwards
        own = sorted((item for item in earlier if id(module_of(item[1])) in inside), key=lambda item: -item[0])
        self._places = [place for _, place in own]  # the latest first
        since = [backward for backward in recent if own and backward.serial > own[0][0]]
        # The operations of a backward that retains its graph are not logged.
        self._saw_last = len({it.iteration for it in since}) == 1 and not any(it.retains_graph for it in since)

    def explain(self, path: str) -> tuple[Place | None, tuple[str, str]]:
        """Return the line that uses the module or the parameter at this path, if it is known, and the cause."""
        module = self._modules.get(path)
        if module is not None and (place := call_of(module, self._places)):
            return place, _UNUSED
        held = path
        while isinstance(self._modules.get(parent_path := held.rpartition(".")[0]), _CONTAINERS) and parent_path:
            held = parent_path
        parent, attribute = self._modules.get(parent_path), held.rpartition(".")[2]
        values = (value for kind in type(parent).__mro__ for value in vars(kind).values())
        methods = {code for value in values if type(value) is FunctionType and (code := code_of(value))}
        ran = {code_of(getattr(parent, "forward", None)), *(code for it in self._places for code, _ in it[0])}
        place = _only_line(ATTRIBUTE_LOADS, attribute, methods & ran)
        if (line := line_of(place)) and (statement := statements.statement_at(*line)):
            if held != path or any(isinstance(part, ast.IfExp) for part in statement.parts):
                return place, _CONDITIONAL
            if line in map(line_of, self._places):
                return place, _UNUSED
            if statement.branch or _follows_a_return(statement):
                return place, _CONDITIONAL
        cause, advice = _UNSEEN if self._saw_last and module is not None else _UNKNOWN
        if place is None and (place := _only_line(("STORE_ATTR",), attribute, methods)):
            cause = f"this line puts it in the model, but {cause}"
        return place, (cause, advice)


def _only_line(opnames: Collection[str], attribute: str, methods: Iterable[CodeType]) -> Place | None:
    """Return the only line that uses `self.<attribute>` with these opcodes, not counting assignments of a constant."""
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
