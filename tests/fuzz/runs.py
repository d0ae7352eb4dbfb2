"""Runs a program on a device: as its oracle, on stock PyTorch, or under a checker."""

import contextlib
import io
import linecache
import warnings
from dataclasses import dataclass, field

import torch
from fuzz import parts
from fuzz.oracle import Oracle

from gradsafe_plugins import Checker

FILE = "<program>"
VALUES_PER_ITERATION = 6


@dataclass
class Run:
    values: list = field(default_factory=list)  # after each step: the gradient applied, the weight and the loss
    error: Exception = None
    findings: list = field(default_factory=list)
    values_before_finding: int = 0
    # These three belong to the oracle's run: see `Oracle`.
    values_before_overwrite: int = 0  # how many were recorded before a backward read anything overwritten
    overwritten: set = field(default_factory=set)
    saw_a_version_move: bool = False


def run_oracle(program, device):
    oracle = Oracle()
    run = _run(program, program.oracle, device, oracle.copying_slots(), oracle=oracle)
    run.overwritten, run.saw_a_version_move = oracle.overwritten, oracle.saw_a_version_move
    return run


def run_stock(program, device):
    return _run(program, program.text, device, contextlib.nullcontext())


def run_checked(program, device):
    checker = Checker(**program.settings)
    with contextlib.redirect_stderr(io.StringIO()):
        run = _run(program, program.text, device, checker)
    run.findings = checker.report.findings
    return run


def _run(program, text, device, context, oracle=None):
    run = Run()
    generator = torch.Generator().manual_seed(program.seed)
    dtype = torch.float32 if "autocast" in program.features else torch.float64  # autocast leaves float64 alone

    def make(rows):
        return (torch.randn(rows, 3, generator=generator, dtype=dtype) * 0.5).to(device)

    def record(*tensors):
        run.values += [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        if oracle is not None and not oracle.overwritten:
            run.values_before_overwrite = len(run.values)
        if isinstance(context, Checker) and not context.report.findings:
            run.values_before_finding = len(run.values)

    namespace = {**vars(parts), "__name__": "program", "oracle": oracle}
    linecache.cache[FILE] = (len(text), None, text.splitlines(keepends=True), FILE)
    exec(compile(text, FILE, "exec"), namespace)
    try:
        with warnings.catch_warnings(), context:
            warnings.simplefilter("ignore")
            namespace["train"](make, record, device)
    except Exception as error:
        run.error = error
    return run
