"""This module finds a Function or a hook that overwrites a gradient for which another node is still waiting.

The backward of a sum hands one tensor to both of its inputs. The engine keeps it for each node until a second gradient
is added or the node runs. That cannot be seen from Python, so a hook on each node follows it. If a gradient that a
Function or hook receives lies in the storage of a waiting one, `callback_wrappers.py` has the latter summed before and
after the call. The hooks are slow, so a graph that had no such gradient is followed again only when its size changes.

    h = h + FusedNorm.apply(layer(h))    # FusedNorm.backward gets the tensor that h is waiting for
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from typing import Any, Callable, Iterator, Sequence

from torch import Tensor

from gradsafe_plugins._torch.engine import EngineCall, Node, is_accumulator
from gradsafe_plugins._torch.hooks import function_behind
from gradsafe_plugins._torch.sums import rounding_of, sums_of
from gradsafe_plugins._torch.tensors import (
    WeakStorage,
    hooks_of,
    identity_of,
    storage_key,
    unobserved,
    without_overrides,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Backward, Write
from gradsafe_plugins.loop.graph import MAX_NODES, nodes_in, roots_of
from gradsafe_plugins.saved.checksums import Comparison, culprit_of
from gradsafe_plugins.saved.records import Saved, tensors_among
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.source.places import Place, first_line_of

_MAX_GRAPHS = 256


class _Graph:
    """This class knows which gradients the engine holds for each node of one graph."""

    def __init__(self, nodes: list[Node], watch: Callable[..., Any]) -> None:
        # A leaf's hooks are not wrapped, so the gradient is watched from when it is complete until the leaf has it.
        self.hooked = {node: hook for node in filter(is_accumulator, nodes) if (hook := _first_hook(node.variable))}
        self._watch, self._finishes = watch, dict.fromkeys(self.hooked)
        self.edges = {node: node.next_functions for node in nodes if self.hooked or not is_accumulator(node)}
        self.awaited = Counter(child for edges in self.edges.values() for child, _ in edges)
        # By node and input: the storage's key, the dtype, a `WeakStorage`, and the shape, strides and offset; or None
        # for a sum of several. The `WeakStorage` keeps the key from reuse if a hook replaces the gradient.
        self.waiting: dict[Node, dict[int, tuple[Any, ...] | None]] = {}
        self.done: set[Node] = set()

    def hand(self, node: Node, position: int, gradient: Any) -> None:
        """Note that the engine now holds this gradient for one input of `node`."""
        inputs = self.waiting.setdefault(node, {})
        if position in inputs or type(gradient) is not Tensor or storage_key(gradient) == identity_of(gradient):
            inputs[position] = None
        else:
            with contextlib.suppress(RuntimeError):  # it has no strides
                view = gradient.shape, gradient.stride(), gradient.storage_offset()
                inputs[position] = storage_key(gradient), gradient.dtype, WeakStorage(gradient), *view

    def after_node(self, node: Node, produced: Sequence[Any], received: object) -> None:
        if finish := self._finishes.pop(node, None):
            finish()
        self.done.add(node)
        self.waiting.pop(node, None)
        for (child, position), gradient in zip(self.edges[node], produced):
            self.awaited[child] -= 1
            if child not in self.edges and not self.awaited[child]:  # a leaf takes its gradient at once
                self.done.add(child)
                self.waiting.pop(child, None)
            elif gradient is not None and child is not None:
                self.hand(child, position, gradient)
        for (child, _), gradient in zip(self.edges[node], produced) if self.hooked else ():
            if child in self.hooked and not self.awaited[child] and self.waiting.get(child, {}).get(0):
                write = Write("hook", first_line_of(self.hooked[child]))
                self._finishes[child] = self._watch([gradient], child, write.place, lambda write=write: write)


class SharedGradients:
    """This class follows the graphs of running backwards. It finds a fault only while checksums are taken."""

    def __init__(self, saves: SavedTensors) -> None:
        self.graphs: list[_Graph] = []  # one for each backward that is running
        self._saves = saves
        self.unshared: set[object] = set()  # the `identity` of each graph in which no gradient was shared
        self._count_of_shared = 0

    @contextlib.contextmanager
    def following(self, call: EngineCall, identity: object) -> Iterator[None]:
        """Follow the graph of this backward while it runs. `identity` is None for a nested backward."""
        before = self._count_of_shared
        with contextlib.ExitStack() as handles:
            with our_code():
                nodes = nodes_in(roots_of(call.outputs))
                graph = _Graph(nodes if len(nodes) < MAX_NODES else [], self.watch)
                for output, gradient in zip(call.outputs, call.gradients):
                    if isinstance(output, Tensor) and output.grad_fn in graph.edges:
                        graph.hand(output.grad_fn, output.output_nr, gradient)
                for node in graph.edges:
                    handles.callback(node.register_hook(functools.partial(graph.after_node, node)).remove)
            self.graphs.append(graph)
            handles.callback(self.graphs.remove, graph)
            yield
        if before == self._count_of_shared and identity is not None and len(self.unshared) < _MAX_GRAPHS:
            self.unshared.add(identity)

    def watch(self, received: Sequence[Any], own: Node, place: Place, describe: Callable[[], Write]) -> Any:
        """Sum the shared gradients that Python code at `place` is about to get. Return what to call after it."""
        watched = []
        for gradient in tensors_among(received) if self.graphs else ():
            key = storage_key(gradient)
            for graph in self.graphs[:]:
                waiting = ((node, it) for node, inputs in list(graph.waiting.items()) for it in list(inputs.values()))
                sharing = [(node, it) for node, it in waiting if it and it[:2] == (key, gradient.dtype)]
                nodes = list(dict.fromkeys(node for node, _ in sharing))
                for node, (_, _, _, *view) in sharing if len(nodes) > 1 else ():
                    if node is not own:
                        watched.append((self._record(gradient, view, place), node, graph, nodes))
        if not watched:
            return None
        self._count_of_shared += 1
        self._saves.checksums.suspect(tensors_among(received), describe)
        return functools.partial(self._after, watched)

    def _record(self, gradient: Tensor, view: list[Any], place: Place) -> Saved:
        saved = Saved()
        with unobserved():
            saved.tensor = gradient.detach().as_strided(*view)
        saved.original, saved.version, saved.serial, saved.known_place = None, 0, self._saves.serial, place
        saved.is_gradient = saved.by_value = True
        self._saves.index_parts(saved)
        return saved

    def _after(self, watched: list[tuple[Saved, Node, _Graph, list[Node]]]) -> None:
        backward = self._saves.loop.running.current()
        while watched:
            saved, node, graph, nodes = watched.pop()
            sums = sums_of(saved.tensor)
            if backward is not None and saved.checksum is not None and sums and node not in graph.done:
                backward.comparisons.append(comparison := Comparison(saved.checksum, sums, type(node)))
                write = saved.damage.write if saved.damage else None
                backward.final_checks.append(functools.partial(self._judge, comparison, write, graph.done, nodes))

    def _judge(
        self, comparison: Comparison, write: Write | None, done: set[Node], nodes: list[Node], backward: Backward
    ) -> None:
        allowed = rounding_of(comparison.sums)
        # With `inputs=`, a node may be handed a gradient and never run.
        if comparison.change > allowed and len(done.intersection(nodes)) > 1:
            backward.spoiled_gradients.append(comparison.read(write or culprit_of(comparison.checksum, allowed), ""))


def _first_hook(leaf: Tensor) -> Any:
    with without_overrides():
        return next(map(function_behind, (hooks_of(leaf) or {}).values()), None)
