"""Runs a program on a device: as its oracle, on stock PyTorch, or under a checker."""

import contextlib
import io
import linecache
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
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
    live_activations: list = field(default_factory=list)  # how many outlived each forward, if the program offloads
    # These three belong to the checked run.
    findings: list = field(default_factory=list)
    values_before_finding: int = 0  # how many were recorded before the first finding
    blind_spots: list = field(default_factory=list)
    # These seven belong to the oracle's run: see `Oracle`.
    overwritten: set = field(default_factory=set)
    guilty_lines: set = field(default_factory=set)
    values_before_overwrite: int = 0  # how many were recorded while `overwritten` was empty
    values_before_autograd_reads: int = 0  # how many, while only a ctx or a closure had read overwritten values
    values_before_saved_reads: int = 0  # how many, while no saved tensor had been overwritten
    values_before_guilt: int = 0  # how many were recorded while `guilty_lines` was empty
    with_live_closures: "Run" = None  # the same run, but with no copies for what a ctx or a closure holds


def run_oracle(program, device):
    oracle = Oracle()
    run = _run(program, program.oracle, device, oracle=oracle)
    run.overwritten, run.guilty_lines = oracle.overwritten, oracle.guilty_lines
    if oracle.overwritten & {"ctx", "closure"}:
        run.with_live_closures = _run(program, program.oracle, device, oracle=Oracle(copies_kept=False))
    return run


def run_stock(program, device):
    return _run(program, program.text, device)


def run_checked(program, device):
    checker = Checker(**program.settings)
    with contextlib.redirect_stderr(io.StringIO()):
        run = _run(program, program.text, device, checker=checker)
    run.findings, run.blind_spots = checker.report.findings, checker.report.blind_spots
    return run


def _run(program, text, device, oracle=None, checker=None):
    activations = parts.Activations()
    run = Run(live_activations=activations.counts)
    generator = torch.Generator().manual_seed(program.seed)
    dtype = torch.float32 if "autocast" in program.features else torch.float64  # autocast leaves float64 alone

    def make(rows):
        return (torch.randn(rows, 3, generator=generator, dtype=dtype) * 0.5).to(device)

    def record(*tensors):
        run.values += [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        if oracle is not None and not oracle.overwritten:
            run.values_before_overwrite = len(run.values)
        if oracle is not None and oracle.overwritten <= {"ctx", "closure"}:
            run.values_before_autograd_reads = len(run.values)
        if oracle is not None and "saved" not in oracle.overwritten:
            run.values_before_saved_reads = len(run.values)
        if oracle is not None and not oracle.guilty_lines:
            run.values_before_guilt = len(run.values)
        if checker is not None and not checker.report.findings:
            run.values_before_finding = len(run.values)

    def train():
        with oracle.copying_saved_tensors() if oracle else contextlib.nullcontext():
            namespace["train"](make, record, device)

    # The checker searches a program's globals, so they hold only the names that it uses.
    namespace = {name: getattr(parts, name) for name in vars(parts).keys() & re.findall(r"\w+", text)}
    namespace.update(__name__="program", oracle=oracle, activations=activations)
    linecache.cache[FILE] = (len(text), None, text.splitlines(keepends=True), FILE)
    exec(compile(text, FILE, "exec"), namespace)
    try:
        with warnings.catch_warnings(), _training_thread(program) as call, checker or contextlib.nullcontext():
            warnings.simplefilter("ignore")
            call(train)
    except Exception as error:
        run.error = error
    return run


@contextlib.contextmanager
def _training_thread(program):
    """Yield a function that calls its argument on the thread where the program trains."""
    if "old-training-thread" in program.features:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()  # A pool starts its thread at the first task.
            yield lambda train: pool.submit(train).result()
    elif "new-training-thread" in program.features:
        yield parts.on_worker
    else:
        yield lambda train: train()
