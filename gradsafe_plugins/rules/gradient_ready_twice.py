"""DDP was handed the gradient of one parameter twice for one reduction, and refused the second."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node
from gradsafe_plugins._torch.modules import parameters_in
from gradsafe_plugins._torch.sequence_numbers import number_of
from gradsafe_plugins.loop.graph import children, leaf_of, leaves_in, nodes_in, roots_of
from gradsafe_plugins.loop.registration import full_name
from gradsafe_plugins.rules.refusals import refusal_in
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule
from gradsafe_plugins.source.module_calls import call_of
from gradsafe_plugins.source.module_changes import checkpoints_line
from gradsafe_plugins.source.places import Place, line_of, module_of
from gradsafe_plugins.source.reach import held_closely
from gradsafe_plugins.source.scopes import Scope

_ERROR = "Expected to mark a variable ready only once"
_SEARCH = "`find_unused_parameters` marked it as unused, since "


class _Cause(NamedTuple):
    """Why the gradient came twice, and what to do."""

    fact: str
    advice: str


_NOT_REENTRANT = (
    "pass `use_reentrant=False` to the checkpoint (in transformers, `gradient_checkpointing_kwargs="
    '{"use_reentrant": False}`). Where there is no such option, and the graph is the same in every iteration, '
    "give DDP `static_graph=True` (in torch 1.10, call its `_set_static_graph()`)"
)
_SHARED = _Cause(
    "it runs in more than one reentrant checkpoint, and each has a backward of its own",
    _NOT_REENTRANT,
)
_TIED = _Cause(
    "it is used both outside and inside a reentrant checkpoint, which has a backward of its own",
    _NOT_REENTRANT,
)
_HIDDEN = _Cause(
    _SEARCH + "a reentrant checkpoint hides it from that search",
    _NOT_REENTRANT + ". If every parameter is used, switching `find_unused_parameters` off is enough",
)
_SECOND = _Cause(
    "this is a second backward since the last forward, and the first reached only a part of the model",
    "add the losses and run one backward, or run a forward before each backward, with `find_unused_parameters=True` "
    "if each trains only a part. For a gradient that is only looked at, use `torch.autograd.grad`",
)
_EARLIER_FORWARD = _Cause(
    _SEARCH + "DDP searches only the last forward before a backward, and an earlier one used it",
    "do the work of both calls in one `forward`, or run a backward after each. If the calls together use every "
    "parameter, switching `find_unused_parameters` off is enough",
)
_OUTSIDE = _Cause(
    _SEARCH + "no output of `forward` depends on it, yet the loss does",
    "use it inside `forward`, and return the result in a tensor, a list, a tuple or a dict. If the loss uses every "
    "parameter, switching `find_unused_parameters` off is enough",
)
_UNKNOWN = _Cause(
    "gradsafe could not see where both came from",
    "look for a reentrant checkpoint, a second backward after one forward, or a use of it outside `forward`",
)


class GradientReadyTwice(Rule):
    """Reads the graph of the failed backward, and speaks once the error has ended the run, so as not to replace it."""

    _fault: Fault | None = None

    def after_failed_backward(self, backward: Backward) -> None:
        failures = self.replicas.failures(_ERROR) if _ERROR in backward.failure else []
        if not failures:
            return
        nodes = nodes_in(roots_of(backward.outputs))
        leaves = {id(leaf) for leaf in map(leaf_of, nodes) if leaf is not None}
        wrapper, indices = max(
            failures, key=lambda failure: len(leaves.intersection(map(id, parameters_in(failure[0]))))
        )
        registration = self.replicas.registration_of(wrapper)
        subject, culprit, cause = "a parameter", None, _UNKNOWN
        for key in registration.keys_at(indices):
            subject = f"`{full_name(wrapper.module, registration.names[key], self.loop.wiring.name_of)}`"
            culprit, cause = self._explain(backward, nodes, key, wrapper)
        message = f"DDP got the gradient of {subject} twice: {cause.fact}"
        self._fault = Fault(self, culprit, message, cause.advice, backward=backward, stops=True, stock_raises=True)

    def at_error(self, error: BaseException) -> Faults:
        fault, refusal = self._fault, refusal_in(error, _ERROR)
        if fault is None or refusal is None:
            return []
        if fault.culprit and fault.advice.startswith(_NOT_REENTRANT):
            fault.culprit = checkpoints_line(fault.culprit, Scope.of_frames(refusal.passed))
        return [fault]

    def _explain(
        self, backward: Backward, nodes: list[Node], key: int, wrapper: ddp.Wrapper
    ) -> tuple[Place | None, _Cause]:
        searches = wrapper.find_unused_parameters
        own = [node for node in nodes if id(leaf_of(node)) == key]
        users = [node for node in nodes if own and own[0] in children(node)]
        checkpoints = {node: place for node in nodes if (place := self.loop.origins.checkpoint_at(node))}
        holders = [node for node in checkpoints if _may_hold(node, key)]
        has_other_ways = searches or any(isinstance(node, FUNCTION_NODE) for node in nodes)
        if not has_other_ways or self._follows_another(backward, [*users, *holders], key):
            return backward.place, _SECOND
        is_behind_output = any(id(leaf) == key for leaf in leaves_in(filter(ddp.is_sink, nodes)))
        if len(holders) + bool(own) > 1 or (searches and holders):
            cause = _TIED if own else _SHARED if len(holders) > 1 and not searches else _HIDDEN
            return self._one_line_of([checkpoints[node] for node in holders], key), cause
        if searches and own:
            use = self._use_by(users, nodes)
            return use and (call_of(wrapper.module, [use]) or use), _EARLIER_FORWARD if is_behind_output else _OUTSIDE
        return None, _UNKNOWN

    def _follows_another(self, backward: Backward, users: list[Node], key: int) -> bool:
        """Whether an earlier backward has given its optimizer gradient since these nodes were made."""
        gradient, origins = self.gradients.by_parameter.get(key), self.loop.origins
        if gradient is None or not users or not origins.can_compare:
            return False
        newest = max(map(number_of, users))
        since = (other for number, other in origins.recent if number > newest and other is not backward)
        return any(owner in other.receivers for other in since for owner in gradient.owners)

    def _one_line_of(self, places: list[Place], key: int) -> Place | None:
        """Of these checkpoints. Where they differ, a watched recomputation shows which have run the parameter."""
        ran = {
            (code.co_filename, line)
            for _, place in self.loop.origins.operations()
            if _has(module_of(place), key, recurse=False)
            for code, line in place[0]
        }
        sure = [place for place in places if line_of(place) in ran]
        return sure[0] if sure else places[0] if len(set(map(line_of, places))) == 1 else None

    def _use_by(self, users: list[Node], nodes: list[Node]) -> Place | None:
        """A node that saves nothing has no line. One that only prepares the weight is followed to its own users."""
        while users and self.loop.origins.can_compare:
            read = next(filter(None, map(self.loop.origins.read_at, users)), None)
            if read is not None:
                return read.place
            views = {node for node in users if len(node.next_functions) == 1}
            users = [node for node in nodes if not views.isdisjoint(children(node))]
        return None


def _may_hold(checkpoint: Node, key: int) -> bool:
    tensors, modules = held_closely(vars(checkpoint).values())
    return key in map(id, tensors) or any(_has(module, key, recurse=True) for module in modules)


def _has(module: nn.Module | None, key: int, recurse: bool) -> bool:
    return module is not None and key in map(id, module.parameters(recurse))
