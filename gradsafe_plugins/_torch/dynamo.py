"""The point at which Dynamo hands a graph to a backend, and the caches around it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from dataclasses import dataclass, replace
from types import CodeType, MethodDescriptorType, MethodType
from typing import Any, Callable, ContextManager, Sequence

import torch
from torch import Tensor, nn

from gradsafe_plugins._python.replacements import Replacements, ignoring_warnings
from gradsafe_plugins._torch import find, require
from gradsafe_plugins._torch.compilers import DEFERS_HOOKS, inside_backend
from gradsafe_plugins._torch.engine import Node
from gradsafe_plugins._torch.graphs import GraphNode, leaves, module_path_of
from gradsafe_plugins._torch.sequence_numbers import number_of

COMPILED_NODE = "CompiledFunctionBackward"

_CACHES = ("enable_autograd_cache", "enable_remote_autograd_cache")
# What Dynamo wrote while a checker ran. By id, since its constants may be unhashable.
_watched: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_traced: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()  # the program's, likewise


@dataclass
class Compilation:
    """One graph on its way to the backend."""

    graph: Any
    run: Callable[[], Callable[..., Any]]  # calls the backend; may be repeated after a failure
    code: CodeType  # of the frame that is being compiled
    scope: dict[str, Any]
    is_piece: bool = False  # of a graph that was handled whole, and then split at DDP's buckets
    is_backward: bool = False  # from compiled autograd

    def module_of(self, node: GraphNode) -> nn.Module | None:
        path = module_path_of(node)
        with contextlib.suppress(Exception):
            module = eval(path, dict(self.scope)) if path else None  # as Dynamo's guards do
            return module if isinstance(module, nn.Module) else None
        return None


def has_compiler() -> bool:
    return hasattr(torch, "compile")


def probe() -> None:
    """Raise if a seam is gone. It compiles nothing."""
    if has_compiler():
        graphs = find("torch._dynamo.output_graph", "OutputGraph")
        require(hasattr(graphs, "call_user_compiler"), "Dynamo to call its backend in call_user_compiler")
        require(find("torch._dynamo.eval_frame", "reset_code"), "a way to drop a function from Dynamo's cache")
        builder = find("torch._dynamo.variables.builder", "VariableBuilder")
        require(hasattr(builder, "_wrap"), "Dynamo to take in values through VariableBuilder._wrap")
        require(hasattr(find("torch._dynamo.convert_frame", "output_codes"), "seen"), "Dynamo to list its code")


def wrap_tracing(replacements: Replacements, unhooked: Callable[[], ContextManager[None]]) -> None:
    """Before torch 2.5, saved-tensor hooks also fire for the fake tensors on which the compiler runs the program."""
    original = None if DEFERS_HOOKS else find("torch._dynamo.convert_frame", "_compile")
    if original is None:
        return

    @functools.wraps(original)
    def _compile(*args: Any, **kwargs: Any) -> Any:
        with unhooked() if replacements.live else contextlib.nullcontext(), inside_backend():
            return original(*args, **kwargs)

    replacements.replace(sys.modules["torch._dynamo.convert_frame"], "_compile", _compile)


def wrap_backends(replacements: Replacements, handler: Callable[[Compilation], Callable[..., Any]]) -> None:
    """`handler` returns what is to run in the graph's place. A graph that is to leave the process is left alone."""
    owner = find("torch._dynamo.output_graph", "OutputGraph")
    original = owner.call_user_compiler

    def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            with inside_backend():
                return original(output, graph, *args, **kwargs)

        frame = getattr(output, "root_tx", None)
        is_exported = getattr(output, "export", False) or getattr(output, "package", None) is not None
        if not replacements.live or frame is None or is_exported:
            return run()
        _traced.update({id(code): code for code in getattr(output.tracing_context, "traced_code", ())})
        scope = {"L": getattr(output, "local_scope", {}), "G": getattr(output, "global_scope", {})}
        is_backward = bool(find("torch._dynamo.compiled_autograd", "in_compiled_autograd_region"))
        whole, pieces = Compilation(graph, run, frame.f_code, scope, is_backward=is_backward), Replacements()
        try:
            _wrap_pieces(pieces, whole, handler)
            return handler(whole)
        finally:
            pieces.restore()

    unwatched = {key: code for key, code in _written_code().items() if key not in _watched}
    replacements.replace(owner, "call_user_compiler", call_user_compiler)
    replacements.after_restoring(
        lambda: _watched.update({key: code for key, code in _written_code().items() if key not in unwatched})
    )


def show_methods_unwrapped(replacements: Replacements) -> None:
    """In `x.mul_(y.item())` the bound method outlives a graph break. Meeting ours, Dynamo would cut other graphs."""
    builder = find("torch._dynamo.variables.builder", "VariableBuilder")
    original = builder._wrap

    def _wrap(self: Any, value: Any) -> Any:
        if type(value) is MethodType and isinstance(value.__self__, Tensor) and replacements.live:
            method = getattr(value.__func__, "__wrapped__", None)
            if type(method) is MethodDescriptorType:
                value = method.__get__(value.__self__)
        return original(self, value)

    replacements.replace(builder, "_wrap", _wrap)


def _wrap_pieces(replacements: Replacements, whole: Compilation, handler: Callable[[Compilation], Any]) -> None:
    """Under DDP each piece is compiled alone, so one may overwrite what an earlier one saved."""
    owner = getattr(sys.modules.get("torch._dynamo.backends.distributed"), "SubmodCompiler", None)
    if owner is None:
        return
    original = owner.__init__

    def __init__(interpreter: Any, *args: Any, **kwargs: Any) -> None:
        original(interpreter, *args, **kwargs)
        backend: Any = getattr(interpreter, "compiler", None)

        def compiler(piece: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(backend, piece, *args, **kwargs)
            return handler(replace(whole, graph=piece, run=run, is_piece=True))

        if backend is not None and replacements.live:
            interpreter.compiler = compiler

    replacements.replace(owner, "__init__", __init__)


def _written_code() -> dict[int, CodeType]:
    references = find("torch._dynamo.convert_frame", "output_codes").seen
    return {id(code): code for code in (reference() for reference in references) if code is not None}


def was_traced(code: CodeType) -> bool:
    """Whether Dynamo has traced it. If so, replacing a global that it names causes a recompilation."""
    return id(code) in _traced


def has_unwatched_regions() -> bool:
    """Whether something was compiled while no checker ran."""
    return not _written_code().keys() <= set(_watched)


def is_backend_failure(error: Exception) -> bool:
    """Dynamo also steers itself with exceptions, such as one that restarts its analysis."""
    return hasattr(error, "inner_exception")


def is_uncompiled(compilation: Compilation, result: Any) -> bool:
    """Whether the backend handed the graph back as it was, as "eager" does."""
    return getattr(result, "__self__", result) is compilation.graph


def run_by_node(
    graph: Any, around: Callable[[GraphNode, dict[GraphNode, Any], Callable[[], Any]], Any], *args: Any
) -> Any:
    """`around` is given each node, the values so far and a function that runs the node."""
    interpreter: Any = torch.fx.Interpreter(graph)
    run_node = interpreter.run_node
    values: dict[GraphNode, Any] = {}

    def step(node: GraphNode) -> Any:
        return around(node, values, lambda: run_node(node))

    interpreter.extra_traceback, interpreter.run_node = False, step
    try:
        return interpreter.run(*args, initial_env=values)
    finally:
        values.clear()  # the interpreter is in a cycle, and must not keep a graph alive


def forget_compiled(code: CodeType) -> None:
    find("torch._dynamo.eval_frame", "reset_code")(code)


def without_cache() -> Any:
    """AOTAutograd's cache goes by Dynamo's graph, which is the same for a stock result and a repaired one."""
    config = find("torch._functorch", "config")
    switches = {name: False for name in _CACHES if hasattr(config, name)}
    return config.patch(switches) if switches else contextlib.nullcontext()


def without_anomaly_warnings() -> ContextManager[None]:
    """AOTAutograd traces in anomaly mode."""
    return ignoring_warnings(r"Error detected in \w+\. ")


def nodes_made(since: int, values: Sequence[Any]) -> list[Node]:
    """The compiled nodes behind these tensors that are no older than this sequence number."""
    pending = [item.grad_fn for item in leaves(values) if isinstance(item, Tensor)]
    seen: dict[Node, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and number_of(node) >= since:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return [node for node in seen if type(node).__name__ == COMPILED_NODE]


def run_eagerly() -> None:
    """From here on `torch.compile` does nothing in this process."""
    set_stance = find("torch.compiler", "set_stance")
    if set_stance is None:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    else:
        set_stance("force_eager")


def draw_as_eager() -> None:
    """Have inductor draw the random numbers that eager code does."""
    config = sys.modules.get("torch._inductor.config")
    if config is not None:
        config.fallback_random = True  # type: ignore[attr-defined]


def is_compilers_own(module: nn.Module) -> bool:
    """How many of these there are depends on the compiler's caches."""
    return type(module).__module__.startswith(("torch.fx.", "torch._dynamo.", "torch._functorch.", "torch._inductor."))
