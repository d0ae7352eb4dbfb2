"""What `gradsafe doctor` shows: the self-test, and small faulty programs repaired from end to end."""

from __future__ import annotations

import logging
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from gradsafe_plugins._torch import self_test
from gradsafe_plugins.checker import Checker

TORCH = f"torch {torch.__version__}"


class Row(NamedTuple):
    """One thing that was tried."""

    subject: str
    failure: str = ""


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise ValueError(f"cannot use the device {name!r}: {str(error).partition(chr(10))[0][:200]}") from None
    return device


def seams() -> list[Row]:
    results = self_test.results()
    return [Row(item.seam, item.failure and f"{item.failure}; off: {self_test.lost_by(item)}") for item in results]


def trials(device: torch.device) -> list[Row]:
    programs: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], str]] = {
        "repair of a write": (_write, "saved-tensor-mutated"),
        "repair of a write through .data": (_silent_write, "saved-tensor-mutated"),
        "repair of an early step": (_early_step, "step-before-backward"),
    }
    return [Row(subject, _failure_of(program, rule, device)) for subject, (program, rule) in programs.items()]


def _failure_of(program: Callable[[Tensor, Tensor], Tensor], rule: str, device: torch.device) -> str:
    """Each program's loss has the first value of `factor` as its gradient."""
    quiet = logging.Logger("gradsafe")
    quiet.addHandler(logging.NullHandler())
    x, factor = (torch.full((2,), value, device=device, requires_grad=True) for value in (1.0, 3.0))
    try:
        with Checker() as checker:
            checker.log_to(quiet)
            (gradient,) = torch.autograd.grad(program(x, factor), x)
    except RuntimeError as error:
        return "stopped: " + str(error).partition("\n")[0][:120]
    if gradient.tolist() != [3.0, 3.0]:
        return "not repaired"
    return "" if [finding.rule for finding in checker.report.findings] == [rule] else "not named"


def _write(x: Tensor, factor: Tensor) -> Tensor:
    loss = (x * factor).sum()
    factor.detach().add_(1)
    return loss


def _silent_write(x: Tensor, factor: Tensor) -> Tensor:
    loss = (x * factor).sum()
    factor.data.add_(1)
    return loss


def _early_step(x: Tensor, factor: Tensor) -> Tensor:
    optimizer = torch.optim.SGD([factor], lr=1.0)
    loss = (x * factor).sum()
    factor.sum().backward()
    optimizer.step()
    return loss
