"""This module works out which optimizers' weights a backward passes through, and whose lie further upstream.

The rule gradient-leak uses that to tell a GAN's two losses apart, and step-before-backward to choose its advice.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Iterator

from torch import Tensor

from gradsafe_plugins._torch.engine import Node, is_accumulator
from gradsafe_plugins.loop.events import Backward, OptimizerInfo
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.graph import children, leaf_of, roots_of, walk
from gradsafe_plugins.loop.origins import Origins

# These nodes only prepare a weight for use: they are views, casts and normalisations.
_PREPARES_WEIGHT = frozenset(
    "T Transpose Permute View Reshape ReshapeAlias UnsafeView Expand Squeeze Unsqueeze Slice Select AsStrided Alias "  # noqa: SIM905
    "ToCopy Copy Clone Div Mul Mv Dot Norm WeightNormInterface Broadcast Embedding Exp Softplus Sigmoid Softmax".split()
)
# An operand of these nodes may lack a graph without being a batch of data.
_NO_LAYERS = frozenset({"AccumulateGrad", "Add", "Sub", "Mul", "Div", "Copy", "MseLoss", "L1Loss"})


class Route:
    """A route is what a running backward's graph shows about the optimizers. It keeps no node and no tensor."""

    def __init__(self, backward: Backward, gradients: Gradients, origins: Origins) -> None:
        # Sets are bit masks here, with a bit for each optimizer and, above those, one for each parameter.
        optimizers = {info: 1 << at for at, info in enumerate(dict.fromkeys([*backward.receivers, *gradients.mine()]))}
        weights: dict[int, int] = {}  # the keys are the ids of the parameters
        self.reached: set[OptimizerInfo] = set()  # the optimizers that have a parameter in the graph

        def bits_of(leaf: Tensor) -> int:
            gradient = gradients.of(leaf)
            if gradient is None:
                return 0
            self.reached.update(gradient.owners)
            own = weights.setdefault(id(leaf), 1 << (len(optimizers) + len(weights)))
            return own + sum(optimizers.get(info, 0) for info in set(gradient.owners))

        upstream: dict[OptimizerInfo, int] = defaultdict(int)
        nodes = list(walk(roots_of(backward.outputs)))
        layers = set(_layers(nodes, bits_of, (1 << len(backward.receivers)) - 1))
        self.sees_data: set[OptimizerInfo] = set()  # each has a layer that runs on data and on other layers' output
        for kind, used, behind in layers:
            for info in (info for info, bit in optimizers.items() if behind and used & bit):
                upstream[info] |= behind
                if (kind, used, 0) in layers:
                    self.sees_data.add(info)
        inputs = [leaf for leaf in map(leaf_of, nodes) if leaf is not None and gradients.of(leaf) is None]
        self.is_penalty = not inputs and not any(map(_reads_data, nodes))  # the loss depends on the weights alone
        older = set(nodes).difference(origins.made_since(nodes, backward.serial))
        self.has_own_forward = all(map(is_accumulator, older))  # the whole graph is newer than the previous backward
        self.has_checkpoint = any(kind == "CheckpointFunction" for kind, _, _ in layers)
        self.weights = set(weights)
        self._behind = {info: {key for key, bit in weights.items() if mask & bit} for info, mask in upstream.items()}
        passes = {info: {to for to, bit in optimizers.items() if mask & bit} for info, mask in upstream.items()}
        self.passed = {info for info, to in passes.items() if to - {info}}  # optimizers with others upstream
        # For each optimizer that the backward passes through, these are the optimizers further upstream.
        # Two optimizers that pass through each other, such as one for weights and one for biases, train one network.
        self.passes = {
            info: {other for other in to if info not in passes.get(other, ())} for info, to in passes.items()
        }
        self.passed_before: dict[OptimizerInfo, list[OptimizerInfo]] = {}  # the inverse of `passes`
        for info, to in self.passes.items():
            for other in to:
                self.passed_before.setdefault(other, []).append(info)

    def is_judged_by(self, judge: OptimizerInfo, judges_loss: Route, has_more_losses: bool) -> bool:
        """Return whether both losses score the same network's output with `judge`'s weights, as adversaries do.

        An actor's loss does not count: it passes through the critic to weights that the critic's loss never reaches.
        To rule out a penalty on a classifier's output, the judge must also see real data, either in `judges_loss` or
        in another loss of its own (`has_more_losses`).
        """
        if not self.passes.get(judge) or not self._behind[judge] <= judges_loss.weights:
            return False
        return has_more_losses or judge in judges_loss.sees_data


def _kind(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]


def _reads_data(node: Node) -> bool:
    """Return whether a node is a layer that was given a tensor with no graph, as a network's first layer is."""
    kind, inputs = _kind(node), len(children(node))
    if kind.startswith(("Embedding", "Index")):
        return True
    return kind not in _NO_LAYERS and (not inputs or inputs < len(node.next_functions))


def _layers(nodes: list[Node], bits_of: Callable[[Tensor], int], receivers: int) -> Iterator[tuple[str, int, int]]:
    """For each node that uses weights, yield its kind and two bit masks: those weights, and the weights upstream.

    Each node must come after its children. `receivers` has the bits of all optimizers that got gradient.
    """
    reach: dict[Node, int] = {}
    weights: set[Node] = set()
    checkpoints = 0
    for node in nodes:
        leaf = leaf_of(node)
        if leaf is not None:
            reach[node] = bits_of(leaf)
            receivers &= ~reach[node]
            weights.add(node)
            continue
        used = upstream = 0
        for child in children(node):
            if child in weights:
                used |= reach[child]
            else:
                upstream |= reach.get(child, 0)
        reach[node] = used | upstream
        kind = _kind(node)
        if kind in _PREPARES_WEIGHT and weights.issuperset(children(node)):
            weights.add(node)
        elif kind == "CheckpointFunction":
            checkpoints |= upstream
        elif used:
            yield kind, used, upstream
    if checkpoints:  # the receivers that are left have weights inside a reentrant checkpoint, and not in the graph
        yield "CheckpointFunction", receivers, checkpoints
