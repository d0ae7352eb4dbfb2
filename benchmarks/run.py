"""Measures gradsafe against a bare run, prints the tables of docs/performance.md, and exits with 1 over a limit.

Run it while nothing else does. The column "bare again" shows the noise.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import logging
import os
import statistics
import sys
import time
import warnings
from typing import NamedTuple

import models
import torch

from gradsafe_plugins import Checker

WINDOW, WARM_UP, MEASURED = 4, 8, 5  # steps
MEMORY_LIMIT = 1.02
DEEP_MODELS = ("resnet50", "bert")


class Mode(NamedTuple):
    """A column of a table of times."""

    label: str
    settings: dict | None = None  # None for a bare run
    phase: str = ""  # the checker's, while it is measured
    limit: float = float("inf")


BARE = Mode("bare again")
AFTER = Mode("later iterations", {"check_iters": WINDOW}, "idle", 1.30)
RESTING = Mode("`always_on=False`", {"check_iters": WINDOW, "always_on": False}, "idle", 1.05)
WATCHING = Mode("first 20 iterations", {"check_iters": "all"}, "watching", 2.0)
PATCHED = Mode("later, with a repair", {"check_iters": WINDOW}, "patched", 1.40)


def train(training, mode, around_step):
    """All steps share one call site, since a new one would reopen the window."""
    with contextlib.nullcontext() if mode.settings is None else Checker(**mode.settings) as checker:
        for index in range(WARM_UP + MEASURED):
            if index >= WARM_UP and checker is not None:
                assert checker.phase == mode.phase, f"{mode.label}: the phase is {checker.phase}"
            with around_step() if index >= WARM_UP else contextlib.nullcontext():
                training.step()
    if checker is not None:
        found = [(finding.outcome, finding.count) for finding in checker.report.findings]
        assert found == ([("repaired", WARM_UP + MEASURED)] if mode is PATCHED else []), checker.report.findings


def now(device):
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def step_time(training, mode, device):
    times = []

    @contextlib.contextmanager
    def timed():
        start = now(device)
        yield
        times.append(now(device) - start)

    train(training, mode, timed)
    return statistics.median(times)


def time_ratios(training, modes, device, rounds):
    """Return the bare step's seconds, and each mode's median ratio to a bare run of the same round."""
    bare, ratios = [], [[] for _ in modes]
    for _ in range(rounds):
        bare.append(step_time(training, BARE, device))
        for mode, column in zip(modes, ratios):
            if mode is PATCHED:
                with training.head.register_forward_hook(models.corrected_gate):
                    corrected = step_time(training, BARE, device)
                with training.head.register_forward_hook(models.faulty_gate):
                    column.append(step_time(training, mode, device) / corrected)
            else:
                column.append(step_time(training, mode, device) / bare[-1])
    return statistics.median(bare), [statistics.median(column) for column in ratios]


def peak_on_cuda(build, mode, device):
    peaks, before = [], torch.cuda.memory_allocated(device)

    @contextlib.contextmanager
    def measured():
        torch.cuda.reset_peak_memory_stats(device)
        yield
        peaks.append(torch.cuda.max_memory_allocated(device) - before)

    train(build(device), mode, measured)
    return max(peaks)


def peak_on_cpu(build, mode, device):
    """The profiler runs from the start, so whatever the window has left behind counts too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        train(build(device), mode, functools.partial(torch.profiler.record_function, "measured"))
    events = [event for event in profile.profiler.kineto_results.events() if event.name() in ("[memory]", "measured")]
    held, peak = 0, None
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        if peak is not None or event.name() == "measured":
            peak = max(peak or 0, held)
    return peak


def peak_memory(build, mode, device):
    """Return the most bytes that tensors take in a measured step, weights and optimizer state included."""
    gc.collect()
    return (peak_on_cpu if device.type == "cpu" else peak_on_cuda)(build, mode, device)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def time_table(title, names, modes, device, rounds, times=1):
    """Print the table, and yield each cell's name, value and limit."""
    print_head(title, "bare step", *(mode.label for mode in modes))
    for name in names:
        torch.manual_seed(0)
        bare, ratios = time_ratios(models.MODELS[name](device, times), modes, device, rounds)
        print_row(name, f"{bare * 1e3:.0f} ms", *(f"{ratio:.2f}" for ratio in ratios))
        for mode, ratio in zip(modes, ratios):
            yield f"{title}: {name}, {mode.label}", ratio, mode.limit


def speed(names, device, rounds):
    chosen = [name for name in names or models.MODELS if name in models.MODELS]
    return time_table("Step time", chosen, (BARE, AFTER, RESTING, WATCHING, PATCHED), device, rounds)


def depth(names, device, rounds):
    chosen = [name for name in names or DEEP_MODELS if name in models.MODELS]
    return time_table("Ten times the depth", chosen, (AFTER, WATCHING), device, (rounds + 1) // 2, times=10)


def memory(names, device, rounds):
    print_head("Peak memory", "bare", AFTER.label)
    for name, build in {**models.MODELS, "compiled": models.compiled}.items():
        if not names or name in names:
            build(device).step()  # so that neither run pays for a library's workspace
            bare = peak_memory(build, BARE, device)
            ratio = peak_memory(build, AFTER, device) / bare
            print_row(name, f"{bare / 1e6:.2f} MB", f"{ratio:.2f}")
            yield f"Peak memory: {name}", ratio, MEMORY_LIMIT


def main():
    tables = {table.__name__: table for table in (speed, depth, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        choices=[*tables, *models.MODELS, "compiled"],
        help="a table or a model; may be repeated",
    )
    parser.add_argument("--rounds", type=int, default=5, help="default 5; the deep models get half as many")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no CUDA device")
    names = [name for name in options.only if name not in tables]
    chosen = [name for name in tables if name in options.only] or list(tables)
    if set(names) == {"compiled"}:
        if "memory" not in chosen:
            parser.error("the compiled model is only in the table of memory")
        chosen = ["memory"]
    logging.getLogger("gradsafe").addHandler(logging.NullHandler())
    warnings.simplefilter("ignore", FutureWarning)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log into the table
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, {hardware}; ratios to a bare run")
    cells = [cell for name in chosen for cell in tables[name](names, torch.device(options.device), options.rounds)]
    over = [f"{name}: {ratio:.2f} is over {limit:.2f}" for name, ratio, limit in cells if round(ratio, 2) > limit]
    print("", *over or ["Every figure is within its limit."], sep="\n")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())
