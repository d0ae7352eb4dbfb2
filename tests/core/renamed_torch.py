"""Runs programs under a checker on torches that have each renamed one private thing, and prints the results as JSON.

Each rename is made in a fork, before gradsafe is imported. Torch's own code is rewritten to use the new name.
"""

import contextlib
import functools
import gc
import inspect
import json
import os
import sys
import traceback
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

KINDS = [{"use_reentrant": True}, {"use_reentrant": False}] if "use_reentrant" in checkpoint.__doc__ else [{}]


def rewritten(code, old, fields):
    changes = {field: tuple(f"{old}2" if name == old else name for name in getattr(code, field)) for field in fields}
    constants = [rewritten(item, old, fields) if inspect.iscode(item) else item for item in code.co_consts]
    if all(changes[field] == getattr(code, field) for field in fields) and tuple(constants) == code.co_consts:
        return code
    return code.replace(co_consts=tuple(constants), **changes)


def rewrite_functions(under, old, fields):
    for item in gc.get_objects():
        if type(item) is types.FunctionType and item.__code__.co_filename.startswith(under):
            item.__code__ = rewritten(item.__code__, old, fields)


def rename_global(old):
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch" and module]
    for namespace in map(vars, modules):
        if old in namespace:
            namespace[f"{old}2"] = namespace.pop(old)
        if old in namespace.get("__all__", ()):
            namespace["__all__"] = [f"{old}2" if name == old else name for name in namespace["__all__"]]
    rewrite_functions(os.path.dirname(torch.__file__), old, ["co_names"])


def rename_push_hook():
    rename_global("_push_saved_tensors_default_hooks")
    if hasattr(torch._C._autograd, "_register_saved_tensors_default_hooks"):
        rename_global("_register_saved_tensors_default_hooks")


def rename_step_cell():
    rewrite_functions(inspect.getfile(torch.optim.Optimizer), "func", ["co_varnames", "co_cellvars", "co_freevars"])


def move_checkpoint():
    module = torch.utils.checkpoint
    old, module.__name__ = module.__name__, "torch.utils._checkpoint"
    sys.modules[module.__name__] = module
    for item in vars(module).values():
        if (inspect.isclass(item) or inspect.isfunction(item)) and item.__module__ == old:
            item.__module__ = module.__name__


def refuse_overlapping_views():
    stock = torch.Tensor.as_strided

    def as_strided(tensor, sizes, strides, *offset):
        if len(sizes) == 2 and 0 < strides[0] < sizes[1] * strides[1] and strides[1] == 1:
            raise RuntimeError("the rows overlap")
        return stock(tensor, sizes, strides, *offset)

    torch.Tensor.as_strided = as_strided


RENAMES = {
    "as_strided": refuse_overlapping_views,
    "DisableTorchFunction": lambda: rename_global("DisableTorchFunction"),
    "push hook": rename_push_hook,
    "_ImperativeEngine": lambda: rename_global("_ImperativeEngine"),
    "hooks-disable": lambda: rename_global("_saved_tensors_hooks_disable"),
    "step cell": rename_step_cell,
    "checkpoint module": move_checkpoint,
}


def train(loss_of, surroundings=contextlib.nullcontext):
    """Return every gradient. The optimizer and its schedule are older than the checker."""
    torch.manual_seed(0)
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    gradients = []
    with surroundings():
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(layer, torch.randn(2, 3, requires_grad=True)).backward()
            gradients += [p.grad.tolist() for p in layer.parameters()]
            optimizer.step()
            schedule.step()
    return gradients


def healthy(layer, x):
    scale = torch.func.grad(lambda t: t.sin().sum())(x.detach()) if hasattr(torch, "func") else 2
    hidden = (layer(x) * scale).relu_()
    return sum(checkpoint(lambda t: layer(t).tanh(), hidden, **kind).sum() for kind in KINDS)


def overwritten_output(faulty, layer, x):
    hidden = layer(x).tanh()
    return (hidden.mul_(2) if faulty else hidden * 2).sum()


def overwritten_inside_checkpoint(kind, faulty, layer, x):
    def block(t):
        hidden = layer(t).tanh()
        return (hidden.mul_(2) if faulty else hidden * 2).sin()

    return checkpoint(block, x, **kind).sum()


def overwritten_checkpoint_input(kind, faulty, layer, x):
    hidden = layer(x)
    output = checkpoint(lambda t: layer(t).tanh(), hidden, **kind)
    return (output + (hidden.mul_(2) if faulty else hidden * 2)).sum()


FAULTS = {"overwritten output": overwritten_output}
for fault in overwritten_inside_checkpoint, overwritten_checkpoint_input:
    FAULTS.update({f"{fault.__name__} {kind}": functools.partial(fault, kind) for kind in KINDS})


def attempt(loss_of, surroundings=contextlib.nullcontext):
    try:
        return train(loss_of, surroundings)
    except RuntimeError as error:
        return str(error)


def checked(loss_of):
    from gradsafe_plugins import Checker
    from gradsafe_plugins.report.text import summary_line

    checker = Checker()
    result = attempt(loss_of, lambda: checker)
    report = checker.report
    return {
        "result": result,
        "rules": [finding.rule for finding in report.findings],
        "blind_spots": report.blind_spots,
        "last_line": summary_line(report),
    }


def results_after(rename):
    rename()
    return {
        "bare": train(healthy),
        "healthy": checked(healthy),
        "faults": {name: checked(functools.partial(fault, True)) for name, fault in FAULTS.items()},
    }


def in_fork(function, *args):
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            result = function(*args)
        except BaseException:
            result = {"crash": traceback.format_exc()}
        with open(write_end, "w") as pipe:
            json.dump(result, pipe)
        os._exit(0)
    os.close(write_end)
    with open(read_end) as pipe:
        text = pipe.read()
    status = os.waitpid(child, 0)[1]
    return json.loads(text) if text else {"crash": f"wait status {status}"}


def stock_results():
    return {
        "healthy": train(healthy),
        "corrected": {name: train(functools.partial(fault, False)) for name, fault in FAULTS.items()},
        "faults": {name: attempt(functools.partial(fault, True)) for name, fault in FAULTS.items()},
    }


if __name__ == "__main__":
    # The modules that torch imports late must be there to be rewritten. No backward may precede a fork.
    healthy(nn.Linear(3, 3), torch.ones(2, 3, requires_grad=True))
    torch.optim.SGD([torch.ones(1)], lr=0.1).step()
    results = {name: in_fork(results_after, rename) for name, rename in RENAMES.items()}
    print(json.dumps({"stock": stock_results(), **results}))
