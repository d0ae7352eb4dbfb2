"""Helpers shared by the test suites."""

import functools
import inspect
import os
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint

from gradsafe_plugins._torch.saved_tensors import fields_of

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
needs_torch2 = pytest.mark.skipif(TORCH < (2, 1), reason="needs torch 2.1 or newer")

_OUR_FOLDER = f"{os.sep}gradsafe_plugins{os.sep}"
_WRITTEN_IN_C = {types.BuiltinFunctionType, types.MethodDescriptorType, types.ModuleType, type, str, type(None)}


def line_of(where, marker):
    """The number of the one line of a function, class or file that ends with `marker`."""
    if isinstance(where, (str, os.PathLike)):
        lines, first = Path(where).read_text(encoding="utf-8").splitlines(), 1
    else:
        lines, first = inspect.getsourcelines(where)
    (found,) = [first + at for at, line in enumerate(lines) if marker in line and f'"{marker}"' not in line]
    return found


def hooks_are_on():
    """Trying `register_hooks` would not tell, since a checker makes that succeed under its own."""
    with torch.enable_grad():
        probe = torch.ones(1, requires_grad=True).exp()
    return not next(fields_of(probe.grad_fn)).unhooked()


def _is_ours(value):
    if type(value) in _WRITTEN_IN_C:  # most of torch, which is searched before and after each test
        return False
    if type(value) is types.FunctionType:
        return _OUR_FOLDER in value.__code__.co_filename
    if isinstance(value, functools.partial):
        return _is_ours(value.func)
    if inspect.ismethod(value):
        return _is_ours(value.__func__)
    if isinstance(value, property):
        return _is_ours(value.fget) or _is_ours(value.fset)
    if isinstance(value, staticmethod):
        return _is_ours(value.__func__)
    return str(type(value).__module__).startswith("gradsafe_plugins.")


def _family(kind):
    return [kind, *(member for child in kind.__subclasses__() for member in _family(child))]


def _has_our_class(owner):
    return inspect.ismodule(owner) and any(
        type(value).__module__.startswith("gradsafe_plugins.") for value in vars(type(owner)).values()
    )


_NODE_CLASS = type(torch.ones(1, requires_grad=True).exp().grad_fn)


def torch_state():
    """Everything of gradsafe's that is in torch now, with the global modes that it may switch."""
    hooks = hooks_are_on()
    optimizers = _family(torch.optim.Optimizer)
    owners = [
        *(torch, torch._VF, torch._C._nn, torch._C._autograd, torch.nn.functional, torch.distributed),
        *(
            torch.linalg,
            torch.fft,
            torch.special,
            torch.nn.init,
            torch.Tensor,
            torch.autograd.Variable,
            threading.Thread,
        ),
        *(torch._C.ScriptFunction, torch._C.ScriptMethod, torch.autograd.function.BackwardCFunction),
        *(torch.utils.checkpoint.CheckpointFunction, *torch.cuda.amp.GradScaler.__mro__),
        getattr(torch, "UntypedStorage", torch.FloatStorage),
        *(getattr(torch._ops, name, object) for name in ("OpOverload", "OpOverloadPacket")),
        *optimizers,
        torch.nn.Module,
        *(_NODE_CLASS, torch._C._autograd.SavedTensor, torch.autograd.function._HookMixin, torch.utils),
    ]
    kernels = ("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction")
    owners += [getattr(sys.modules.get(module), name, object) for module, name in kernels]
    compiler = sys.modules.get("torch._dynamo.output_graph")
    if compiler is not None:
        owners += [compiler.OutputGraph, torch.fx.Interpreter, sys.modules.get("torch._functorch.partitioners", object)]
    if torch.distributed.is_available():
        owners += [torch.nn.parallel.DistributedDataParallel, torch.distributed.Reducer]
        owners.append(torch.distributed.distributed_c10d)
        owners += _family(torch.distributed.ProcessGroup)
        owners += _family(getattr(torch._C._distributed_c10d, "Backend", torch.distributed.ProcessGroup))
        owners.append(sys.modules.get("torch.distributed._functional_collectives", object))
    wrappers = [
        f"{owner.__name__}.{name}" for owner in owners for name, value in list(vars(owner).items()) if _is_ours(value)
    ]
    wrappers += [f"{owner.__name__}.__class__" for owner in owners if _has_our_class(owner)]
    wrappers += [
        f"{kind.__name__}.__call__" for kind in _family(torch.nn.Module) if _is_ours(vars(kind).get("__call__"))
    ]
    for name, function in vars(torch.nn.utils.clip_grad).items():
        cells = getattr(function, "__closure__", None) or ()
        wrappers += [name for inside in (function, *(cell.cell_contents for cell in cells)) if _is_ours(inside)]
    for kind in optimizers:
        function = kind.step
        while function is not None:
            cells = getattr(function, "__closure__", None) or ()
            wrappers += [f"{kind.__name__}.step" for cell in cells if _is_ours(cell.cell_contents)]
            function = getattr(function, "__wrapped__", None)
    return {
        "wrappers": sorted(wrappers),
        "hooks": hooks,
        "anomaly": torch.is_anomaly_enabled(),
        "trace": sys.gettrace(),
    }
