"""Test whether gradsafe works with this PyTorch, and try a few repairs on a device.

The exit status is 1 if anything fails. A run does without the checks that need the failed part, and its report says so.

  gradsafe doctor
  gradsafe doctor --device cuda
"""

from __future__ import annotations

import argparse
import logging
import platform
from typing import TYPE_CHECKING, Any, Callable

import gradsafe_plugins
from gradsafe_plugins.cli.options import UsageError
from gradsafe_plugins.report.phrases import printable

if TYPE_CHECKING:
    from torch import Tensor, device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", metavar="D", help="where to try a repair (default: %(default)s)")


def main(options: argparse.Namespace) -> int:
    import torch  # only now, since `gradsafe --help` imports this module

    from gradsafe_plugins._torch import self_test

    def step(weight: Tensor) -> None:
        weight.sum().backward()
        torch.optim.SGD([weight], lr=1.0).step()

    try:
        device = torch.device(options.device)
        torch.ones(1, device=device).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise UsageError(f"cannot use the device {options.device!r}: {_first_line(error)}") from None
    failures = {
        it.part: it.failure and f"{it.failure}; switched off: {self_test.lost_by(it)}" for it in self_test.results()
    }
    for subject, write, rule in [
        ("a write", lambda weight: weight.detach().add_(1), "saved-tensor-mutated"),
        ("a write through .data", lambda weight: weight.data.add_(1), "saved-tensor-mutated"),
        ("an early step", step, "step-before-backward"),
    ]:
        failures[f"repair of {subject}"] = _try_repair(write, rule, device)
    versions = f"gradsafe {gradsafe_plugins.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {device}\n")
    width = max(map(len, failures))
    for subject, failure in failures.items():
        print(printable(f"{subject:<{width}}  {'FAILED' if failure else 'ok':<6}  {failure}").rstrip())
    return int(any(failures.values()))


def _try_repair(write: Callable[[Tensor], Any], rule: str, device: device) -> str:
    """Call `write` on a saved weight between forward and backward, and return what gradsafe got wrong, if anything."""
    import torch

    quiet = logging.Logger("gradsafe")
    quiet.addHandler(logging.NullHandler())
    x, weight = (torch.full((2,), value, device=device, requires_grad=True) for value in (1.0, 3.0))
    try:
        with gradsafe_plugins.Checker() as checker:
            checker.log_to(quiet)
            loss = (x * weight).sum()
            write(weight)
            (gradient,) = torch.autograd.grad(loss, x)
    except RuntimeError as error:
        return f"the run was stopped: {_first_line(error)}"
    if gradient.tolist() != [3.0, 3.0]:
        return "the gradient was wrong"
    return "" if [finding.rule for finding in checker.report.findings] == [rule] else f"it was not reported as {rule}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
