"""This module wraps the call in which Dynamo hands a graph to its backend, and manages the compiler's caches.

saved/ uses it to follow the writes inside `torch.compile`, and fix/ to learn which lines are compiled.
"""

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
# The code that Dynamo generated (`_checked`) and traced (`_traced`) under a checker, by id, as it may be unhashable.
_checked: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_traced: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


@dataclass
class Compilation:
    """A compilation is one graph on its way to the backend."""

    graph: Any
    run: Callable[[], Callable[..., Any]]  # it calls the backend, and may be repeated after a failure
    code: CodeType  # the function that is being compiled
    scope: dict[str, Any]  # the frame's locals under "L", and its globals under "G"
    is_piece: bool = False  # the whole graph was handled before, and has since been split at DDP's buckets
    is_backward: bool = False  # the graph comes from compiled autograd

    def module_of(self, node: GraphNode) -> nn.Module | None:
        path = module_path_of(node)
        with contextlib.suppress(Exception):
            module = eval(path, dict(self.scope)) if path else None  # as Dynamo's guards do
            return module if isinstance(module, nn.Module) else None
        return None


def has_compiler() -> bool:
    return hasattr(torch, "compile")


def probe() -> None:
    """Raise if a part of Dynamo that this module uses is gone. Nothing is compiled."""
    if has_compiler():
        graphs = find("torch._dynamo.output_graph", "OutputGraph")
        require(hasattr(graphs, "call_user_compiler"), "Dynamo to call its backend in call_user_compiler")
        require(find("torch._dynamo.eval_frame", "reset_code"), "a way to drop a function from Dynamo's cache")
        builder = find("torch._dynamo.variables.builder", "VariableBuilder")
        require(hasattr(builder, "_wrap"), "Dynamo to take in values through VariableBuilder._wrap")
        require(hasattr(find("torch._dynamo.convert_frame", "output_codes"), "seen"), "Dynamo to list its code")


def wrap_tracing(replacements: Replacements, unhooked: Callable[[], ContextManager[None]]) -> None:
    """Compile under `unhooked()`. Before torch 2.5, saved-tensor hooks also fire for the compiler's fake tensors."""

    def compile_frame(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with unhooked(), inside_backend():
            return original(*args, **kwargs)

    if not DEFERS_HOOKS and find("torch._dynamo.convert_frame", "_compile"):
        replacements.wrap(sys.modules["torch._dynamo.convert_frame"], "_compile", compile_frame)


def wrap_backends(replacements: Replacements, handler: Callable[[Compilation], Callable[..., Any]]) -> None:
    """Hand each graph to `handler`, which returns what is to run in its place. Exported graphs are left alone."""

    def call_backend(original: Callable[..., Any], output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            with inside_backend():
                return original(output, graph, *args, **kwargs)

        frame = getattr(output, "root_tx", None)
        is_exported = getattr(output, "export", False) or getattr(output, "package", None) is not None
        if frame is None or is_exported:
            return run()
        _traced.update({id(code): code for code in getattr(output.tracing_context, "traced_code", ())})
        scope = {"L": getattr(output, "local_scope", {}), "G": getattr(output, "global_scope", {})}
        is_backward = bool(find("torch._dynamo.compiled_autograd", "in_compiled_autograd_region"))
        whole = Compilation(graph, run, frame.f_code, scope, is_backward=is_backward)
        with Replacements() as pieces:
            _wrap_pieces(pieces, whole, handler)
            return handler(whole)

    unchecked = {key: code for key, code in _written_code().items() if key not in _checked}
    replacements.wrap(find("torch._dynamo.output_graph", "OutputGraph"), "call_user_compiler", call_backend)
    replacements.after_restoring(
        lambda: _checked.update({key: code for key, code in _written_code().items() if key not in unchecked})
    )


def show_methods_unwrapped(replacements: Replacements) -> None:
    """Show Dynamo torch's own method where our bound wrapper crosses a graph break, as in `x.mul_(y.item())`."""

    def take_in(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if type(value) is MethodType and isinstance(value.__self__, Tensor):
            method = getattr(value.__func__, "__wrapped__", None)
            if type(method) is MethodDescriptorType:  # with our wrapper, Dynamo would break elsewhere
                value = method.__get__(value.__self__)
        return original(builder, value)

    replacements.wrap(find("torch._dynamo.variables.builder", "VariableBuilder"), "_wrap", take_in)


def _wrap_pieces(replacements: Replacements, whole: Compilation, handler: Callable[[Compilation], Any]) -> None:
    """Hand `handler` each piece that DDP compiles alone, since one may overwrite what an earlier one saved."""

    def compile_piece(backend: Callable[..., Any], piece: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(backend, piece, *args, **kwargs)
        return handler(replace(whole, graph=piece, run=run, is_piece=True))

    def set_up(original: Callable[..., None], interpreter: Any, *args: Any, **kwargs: Any) -> None:
        original(interpreter, *args, **kwargs)
        if getattr(interpreter, "compiler", None) is not None:
            interpreter.compiler = functools.partial(compile_piece, interpreter.compiler)

    if owner := getattr(sys.modules.get("torch._dynamo.backends.distributed"), "SubmodCompiler", None):
        replacements.wrap(owner, "__init__", set_up)


def _written_code() -> dict[int, CodeType]:
    references = find("torch._dynamo.convert_frame", "output_codes").seen
    return {id(code): code for code in (reference() for reference in references) if code is not None}


def was_traced(code: CodeType) -> bool:
    """Return whether Dynamo has traced the code. If so, replacing a global that it names causes a recompilation."""
    return id(code) in _traced


def has_unchecked_code() -> bool:
    """Return whether anything was compiled while no checker ran."""
    return not _written_code().keys() <= set(_checked)


def is_backend_failure(error: Exception) -> bool:
    """Return whether the backend raised the error. Dynamo also raises to steer itself, as to restart a trace."""
    return hasattr(error, "inner_exception")


def is_uncompiled(compilation: Compilation, result: Any) -> bool:
    """Return whether the backend handed the graph back as it was, as "eager" does."""
    return getattr(result, "__self__", result) is compilation.graph


def run_by_node(
    graph: Any, around: Callable[[GraphNode, dict[GraphNode, Any], Callable[[], Any]], Any], *args: Any
) -> Any:
    """Interpret a graph, and give `around` each node, the values so far and a function that runs the node."""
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
    """Switch off AOTAutograd's cache, whose key is the same for a graph with a repair and without one."""
    config = find("torch._functorch", "config")
    switches = {name: False for name in _CACHES if hasattr(config, name)}
    return config.patch(switches) if switches else contextlib.nullcontext()


def without_anomaly_warnings() -> ContextManager[None]:
    """Silence the warning that comes with an error while AOTAutograd traces, which it does in anomaly mode."""
    return ignoring_warnings(r"Error detected in \w+\. ")


def nodes_made(since: int, values: Sequence[Any]) -> list[Node]:
    """Return the backward nodes of compiled code behind these tensors, with sequence numbers from `since` on."""
    pending = [item.grad_fn for item in leaves(values) if isinstance(item, Tensor)]
    seen: dict[Node, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and number_of(node) >= since:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return [node for node in seen if type(node).__name__ == COMPILED_NODE]


def run_eagerly() -> None:
    """Make `torch.compile` do nothing in this process from now on."""
    set_stance = find("torch.compiler", "set_stance")  # from torch 2.6
    if set_stance is None:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    else:
        set_stance("force_eager")


def draw_as_eager() -> None:
    """Make inductor draw the same random numbers as eager code."""
    config = sys.modules.get("torch._inductor.config")
    if config is not None:
        config.fallback_random = True  # type: ignore[attr-defined]


def is_compilers_own(module: nn.Module) -> bool:
    """Return whether the compiler made this module. The number of such modules depends on its caches."""
    return type(module).__module__.startswith(("torch.fx.", "torch._dynamo.", "torch._functorch.", "torch._inductor."))
