"""Every in-place operator of the installed torch is repaired or stopped, never silently wrong."""

import inspect
import warnings

import torch

from gradsafe_plugins import Checker, GradSafeError

# These need special arguments, and can crash torch on made-up ones.
LEFT_OUT = (
    "_sobol_",
    "_fused_",
    "_amp_",
    "_sparse",
    "sparse_",
    "_coalesced",
    "_cudnn",
    "_mkldnn",
    "_index_put_impl",
    "_assert",
)


def operators():
    """Found by name in torch's namespaces, and by schema among the registered operators."""
    for owner in (torch.Tensor, torch, torch.nn.functional, torch.nn.init, torch._C._nn):
        for name in dir(owner):
            is_operator = name.startswith("__i") and name not in ("__init__", "__init_subclass__", "__iter__")
            if (name.endswith("_") and not name.endswith("__")) or (is_operator and owner is torch.Tensor):
                yield owner, name
    names = {schema.name for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::")}
    yield from ((torch.ops.aten, name[6:]) for name in sorted(names) if name.endswith("_"))


def argument_lists(name, dtype):
    def other():
        return torch.full((3, 3), 2, dtype=dtype)

    if "_foreach_" in name:
        return [(), (2,), ([other()],), ([other()], [other()]), ([other()], 0.5)]
    index, mask = torch.tensor([1, 0, 2]), torch.eye(3, dtype=torch.bool)
    return [
        *[(), (2,), (other(),), (0, 1), (other(), other()), (other(), 0.5), (mask, 2), (mask, other()), (0.5, True)],
        *[(0, index, other()), (0, index, 2), (0, index.expand(3, 3), other()), ((index,), other()), (2, 0, 0.5)],
        *[(index, other()[0]), ((3, 3), (1, 3)), (index, 0.5, 2.0), (lambda value: value + 1,)],
    ]


def attempt(owner, name, arguments, dtype):
    """Overwrite a saved factor; return whether that changed it, and the gradient's error."""
    weight = torch.ones(3, 3, requires_grad=True)
    factor = (torch.arange(9).view(3, 3) * 0.7 - 2.1).to(dtype)
    before = factor.clone()
    loss = (weight * factor).sum()
    getattr(owner, name)([factor] if "_foreach_" in name else factor, *arguments)
    changed = factor.shape != before.shape or not torch.equal(factor, before)
    return changed, lambda: (torch.autograd.grad(loss, weight)[0] - before).abs().max().item()


def test_no_in_place_operator_is_silently_wrong():
    outcomes = {}
    with warnings.catch_warnings(), Checker(check_iters="all"):
        warnings.simplefilter("ignore")
        for owner, name in operators():
            if name.startswith(LEFT_OUT) or not callable(getattr(owner, name, None)):
                continue
            cases = (
                (dtype, arguments)
                for dtype in (torch.float32, torch.int64)
                for arguments in argument_lists(name, dtype)
            )
            for dtype, arguments in cases:
                try:
                    changed, error = attempt(owner, name, arguments, dtype)
                except GradSafeError:
                    raise
                except Exception:
                    continue  # not this operator's signature
                if changed:
                    try:
                        outcomes[owner, name] = "repaired" if error() == 0 else "wrong"
                    except GradSafeError:
                        outcomes[owner, name] = "stopped"
                    break
    assert [key for key, outcome in outcomes.items() if outcome == "wrong"] == []
    # Stopping is safe, but should stay rare. Before torch 1.12, torch.ops has no Python class to wrap.
    stopped = [key for key, outcome in outcomes.items() if outcome == "stopped"]
    can_wrap_ops = not inspect.isbuiltin(torch.ops.aten.add_)
    assert len([name for owner, name in stopped if owner is not torch.ops.aten or can_wrap_ops]) < 5
    assert len(outcomes) > 250
    print(f"{len(outcomes)} operators: {len(outcomes) - len(stopped)} repaired, {len(stopped)} stopped")
