"""The ways in which a workload is run. Each is a row of the tables."""

import contextlib
import functools
import logging
import warnings
from typing import Callable, NamedTuple

import torch

from gradsafe_plugins import Checker

WINDOW = 2  # iterations; its length has no bearing on what follows it
SETTLING = 6  # iterations after the window, before anything is timed
LONGEST_WINDOW = 50


class Mode(NamedTuple):
    label: str
    context: Callable
    fault: bool = False  # the program has its fault
    closes: bool = False  # it is measured after the window


_watching = functools.partial(Checker, check_iters="all")
_default = functools.partial(Checker, check_iters=WINDOW)

BARE = Mode("bare", contextlib.nullcontext)
MODES = {
    "control": Mode("bare again", contextlib.nullcontext),
    "watching": Mode("watching", _watching),
    "always-on": Mode("always on", _default, closes=True),
    "off": Mode("`always_on=False`", functools.partial(_default, always_on=False), closes=True),
    "patched": Mode("patched", _default, fault=True, closes=True),
    "patched-off": Mode("patched, `always_on=False`", functools.partial(_default, always_on=False), True, True),
    "watching-fault": Mode("watching a fault", _watching, fault=True),
    "anomaly": Mode("`detect_anomaly`", torch.autograd.detect_anomaly),
}
if hasattr(getattr(torch.autograd, "graph", None), "allow_mutation_on_saved_tensors"):
    MODES["allow-mutation"] = Mode("`allow_mutation`", torch.autograd.graph.allow_mutation_on_saved_tensors)
COMPARISONS = ("anomaly", "allow-mutation")  # PyTorch's own tools, which cannot run every workload


def from_one_place(iterate):
    """A new call site reopens the window. Sites differ by three frames, so warm-up and timing must share those."""

    def middle():
        iterate()

    return lambda: middle()


def warm_up(iterate, mode, checker):
    """Run until the mode is in the state that its row names."""
    for _ in range(WINDOW):
        iterate()
    rested = 0
    for _ in range(LONGEST_WINDOW):
        iterate()
        rested = 0 if mode.closes and checker.phase == "watching" else rested + 1
        if rested == SETTLING:
            break
    assert rested == SETTLING, f"{mode.label}: the window did not close"
    if isinstance(checker, Checker):
        repaired = any(finding.outcome == "repaired" for finding in checker.report.findings)
        assert repaired == mode.fault, f"{mode.label}: {checker.report.findings or 'nothing was repaired'}"


def quieten():
    logging.getLogger("gradsafe").addHandler(logging.NullHandler())
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
