"""The rule `gradient-ready-twice` explains DDP's error "Expected to mark a variable ready only once"."""

from __future__ import annotations

from torch import nn

from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node
from gradsafe_plugins._torch.modules import parameters_in
from gradsafe_plugins._torch.sequence_numbers import number_of
from gradsafe_plugins.loop.graph import children, leaf_of, leaves_in, nodes_in, roots_of
from gradsafe_plugins.loop.registration import full_name
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule
from gradsafe_plugins.rules.torch_errors import RaisedFault, find_error
from gradsafe_plugins.source.module_calls import call_of
from gradsafe_plugins.source.module_changes import checkpoints_line
from gradsafe_plugins.source.places import Place, line_of, module_of
from gradsafe_plugins.source.reach import held_closely

_ERROR = "Expected to mark a variable ready only once"
_SEARCH = "`find_unused_parameters` marked it as unused, since "
_OR_SWITCH_OFF = ". If every parameter is used, switching `find_unused_parameters` off is enough"
_NOT_REENTRANT = (
    "pass `use_reentrant=False` to the checkpoint (in transformers, `gradient_checkpointing_kwargs="
    '{"use_reentrant": False}`). Where there is no such option, and the graph is the same in every iteration, '
    "give DDP `static_graph=True` (in torch 1.10, call its `_set_static_graph()`)"
)
# Each of these is a cause and its advice.
_SHARED = "it is used in more than one reentrant checkpoint, and each has a backward of its own", _NOT_REENTRANT
_TIED = "it is used both outside and inside a reentrant checkpoint, which has a backward of its own", _NOT_REENTRANT
_HIDDEN = _SEARCH + "a reentrant checkpoint hides it from that search", _NOT_REENTRANT + _OR_SWITCH_OFF
_SECOND = (
    "this is a second backward since the last forward, and the first reached only a part of the model",
    "add the losses and run one backward, or run a forward before each backward, with `find_unused_parameters=True` "
    "if each trains only a part. For a gradient that you only inspect, use `torch.autograd.grad`",
)
_EARLIER_FORWARD = (
    _SEARCH + "DDP searches only the last forward before a backward, and an earlier one used it",
    "do the work of both calls in one `forward`, or run a backward after each" + _OR_SWITCH_OFF,
)
_OUTSIDE = (
    _SEARCH + "no output of `forward` depends on it, yet the loss does",
    "use it inside `forward`, and return the result in a tensor, a list, a tuple or a dict" + _OR_SWITCH_OFF,
)
_UNKNOWN = (
    "gradsafe could not tell why",
    "look for a reentrant checkpoint, a second backward after one forward, or a use of the parameter outside `forward`",
)


class GradientReadyTwice(Rule):
    """This rule reads the graph of the failed backward, but reports only at exit, so that DDP's error is kept."""

    _fault: Fault | None = None

    def after_failed_backward(self, backward: Backward) -> None:
        failures = self.replicas.failures(_ERROR) if _ERROR in backward.failure else []
        if not failures:
            return
        nodes = nodes_in(roots_of(backward.outputs))
        leaves = {id(leaf) for leaf in map(leaf_of, nodes) if leaf is not None}
        wrapper, indices = max(failures, key=lambda it: len(leaves.intersection(map(id, parameters_in(it[0])))))
        registration = self.replicas.registration_of(wrapper)
        subject, culprit, (cause, advice) = "a parameter", None, _UNKNOWN
        for key in registration.keys_at(indices):
            subject = f"`{full_name(wrapper.module, registration.names[key], self.loop.wiring.name_of)}`"
            culprit, cause, advice = self._diagnose(backward, nodes, key, wrapper)
        message = f"DDP got the gradient of {subject} twice: {cause}"
        self._fault = RaisedFault(self, culprit, message, advice, backward=backward)

    def at_error(self, error: BaseException) -> Faults:
        fault, raised = self._fault, find_error(error, _ERROR)
        if fault is not None and raised is not None:
            if fault.culprit and fault.advice.startswith(_NOT_REENTRANT):
                fault.culprit = checkpoints_line(fault.culprit, raised.scopes())
            yield fault

    def _diagnose(
        self, backward: Backward, nodes: list[Node], key: int, wrapper: ddp.Wrapper
    ) -> tuple[Place | None, str, str]:
        """Return the line, the cause and the advice for the parameter whose id is `key`."""
        searches = wrapper.find_unused_parameters
        own = [node for node in nodes if id(leaf_of(node)) == key]
        users = [node for node in nodes if own and own[0] in children(node)]
        all_checkpoints = {node: place for node in nodes if (place := self.loop.origins.checkpoint_at(node))}
        checkpoints = {node: place for node, place in all_checkpoints.items() if _may_use(node, key)}
        has_other_causes = searches or any(isinstance(node, FUNCTION_NODE) for node in nodes)
        if not has_other_causes or self._follows_another(backward, [*users, *checkpoints], key):
            return backward.place, *_SECOND
        if len(checkpoints) + bool(own) > 1 or (searches and checkpoints):
            texts = _TIED if own else _HIDDEN if searches else _SHARED
            return self._checkpoint_line(list(checkpoints.values()), key), *texts
        if searches and own:
            use = self._line_of_use(users, nodes)
            texts = _EARLIER_FORWARD if key in map(id, leaves_in(filter(ddp.is_sink, nodes))) else _OUTSIDE
            return use and (call_of(wrapper.module, [use]) or use), *texts
        return None, *_UNKNOWN

    def _follows_another(self, backward: Backward, users: list[Node], key: int) -> bool:
        """Return whether an earlier backward has reached the parameter's optimizer since these nodes were made."""
        gradient, origins = self.gradients.by_parameter.get(key), self.loop.origins
        if gradient is None or not users or not origins.can_compare:
            return False
        newest = max(map(number_of, users))
        since = (other for number, other in origins.recent if number > newest and other is not backward)
        return any(owner in other.receivers for other in since for owner in gradient.owners)

    def _checkpoint_line(self, places: list[Place], key: int) -> Place | None:
        """Return the checkpoint whose recomputation was seen to use the parameter, or else the only line among them."""
        uses = (place for _, place in self.loop.origins.operations() if _has(module_of(place), key, recurse=False))
        ran = {(code.co_filename, line) for place in uses for code, line in place[0]}
        sure = [place for place in places if line_of(place) in ran]
        return sure[0] if sure else places[0] if len(set(map(line_of, places))) == 1 else None

    def _line_of_use(self, users: list[Node], nodes: list[Node]) -> Place | None:
        """Return the line of one of these nodes. A view of a weight saves nothing and has no line, so try its users."""
        while users and self.loop.origins.can_compare:
            if read := next(filter(None, map(self.loop.origins.read_at, users)), None):
                return read.place
            views = {node for node in users if len(node.next_functions) == 1}
            users = [node for node in nodes if not views.isdisjoint(children(node))]
        return None


def _may_use(checkpoint: Node, key: int) -> bool:
    tensors, modules = held_closely(vars(checkpoint).values())
    return key in map(id, tensors) or any(_has(module, key, recurse=True) for module in modules)


def _has(module: nn.Module | None, key: int, recurse: bool) -> bool:
    return module is not None and key in map(id, module.parameters(recurse))
