"""Measures gradsafe against a bare run, and prints Markdown tables. Run it while nothing else does."""

import argparse
import contextlib
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import os
import random
import statistics
import sys
import time
import warnings

import torch
import workloads

from gradsafe_plugins import Checker

WARM_UP = 4  # iterations; also closes a window of 2
TURN = 0.03  # seconds that a mode runs before the next has its turn; at least one iteration
ALLOW_MUTATION = getattr(torch.autograd.graph, "allow_mutation_on_saved_tensors", None)
# name -> the context to run in, and whether the program has its fault
MODES = {
    "watching": (functools.partial(Checker, check_iters="all"), False),
    "after the window": (functools.partial(Checker, check_iters=2), False),
    "patched": (functools.partial(Checker, check_iters=2), True),
    "detect_anomaly": (torch.autograd.detect_anomaly, False),
    **({"allow_mutation": (ALLOW_MUTATION, False)} if ALLOW_MUTATION else {}),
}
BARE = (contextlib.nullcontext, False)


def step_times(iterate, device, iterations, seconds=0.0):
    times = []
    while len(times) < iterations or sum(times) < seconds:
        start = time.perf_counter()
        iterate()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times


def serve(build, mode, device, requests):
    """One mode in a process of its own, since a checker changes torch for the whole process."""
    context, fault = mode
    quieten()
    # A GPU's backward has a thread of its own, and its processes start side by side: both need more than one core.
    if device.type == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.manual_seed(0)
    iterate = build(device, fault)
    with context():
        for iterations in iter(requests.recv, None):
            requests.send(statistics.median(step_times(iterate, device, iterations, TURN)))


def ratios(build, modes, device, rounds):
    """The modes take short turns in shuffled order, so that the machine's drift hits them alike."""
    processes = multiprocessing.get_context("spawn" if device.type == "cuda" else "fork")
    workers, pipes = [], {}
    for name, mode in {"bare": BARE, **modes}.items():
        pipes[name], theirs = processes.Pipe()
        workers.append(processes.Process(target=serve, args=(build, mode, device, theirs), daemon=True))
        workers[-1].start()
        theirs.close()

    def turn(name):
        pipes[name].send(1)
        return pipes[name].recv()

    # Nothing is timed yet, so all warm up at once.
    for pipe in pipes.values():
        pipe.send(WARM_UP)
    for pipe in pipes.values():
        pipe.recv()
    found = {name: [] for name in modes}
    for _ in range(rounds):
        times = {name: turn(name) for name in random.sample(list(pipes), len(pipes))}
        for name in modes:
            found[name].append(times[name] / times["bare"])
    for pipe, worker in zip(pipes.values(), workers):
        pipe.send(None)
        worker.join()
    return {name: "{1:.2f} ({0:.2f} to {2:.2f})".format(*statistics.quantiles(found[name])) for name in modes}


def peak_memory(build, mode, device):
    """The most bytes that torch's allocator holds, from building the model until the window has closed."""
    context, fault = mode

    def run():
        torch.manual_seed(0)
        iterate = build(device, fault)
        with context():
            step_times(iterate, device, WARM_UP)

    gc.collect()
    if device.type == "cuda":
        run()  # cuBLAS keeps the workspaces of its first use, which would dwarf a small model
        gc.collect()
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def quieten():
    logging.getLogger("gradsafe").addHandler(logging.NullHandler())
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def table(title, columns):
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |", flush=True)


def speed(options):
    arguments = MODES, options.device, options.rounds
    table("Step time / bare", {name: ratios(build, *arguments) for name, build in workloads.WORKLOADS.items()})


def memory(options):
    columns = {}
    for name, build in workloads.WORKLOADS.items():
        bare = peak_memory(build, BARE, options.device)
        columns[name] = {row: f"{peak_memory(build, mode, options.device) / bare:.2f}" for row, mode in MODES.items()}
    table("Peak memory / bare", columns)


def scaling(options):
    series = {
        "layers (50)": lambda times: (functools.partial(workloads.deep_mlp, layers=50 * times), False),
        "parameters (200)": lambda times: (functools.partial(workloads.many_parameters, size=200 * times), False),
        "optimizers (10)": lambda times: (functools.partial(workloads.many_optimizers, size=10 * times), False),
        "writes into one buffer (100)": lambda times: (
            functools.partial(workloads.buffer_loop, steps=100 * times),
            True,
        ),
    }
    columns = {"size 1x": {}, "size 10x": {}}
    for row, sized in series.items():
        for column, times in zip(columns.values(), (1, 10)):
            build, fault = sized(times)
            modes = {row: (MODES["watching"][0], fault)}
            column.update(ratios(build, modes, options.device, options.rounds))
    table("Watching / bare", columns)


def endurance(options):
    iterate, log = workloads.deep_mlp(options.device, True, layers=2), io.StringIO()
    logging.getLogger("gradsafe").addHandler(logging.StreamHandler(log))
    columns = {}
    with Checker(check_iters="all"):
        for iteration in range(1, 20_001):
            iterate()
            if iteration in (2_000, 10_000, 20_000):
                gc.collect()
                sizes = {"Python memory blocks": sys.getallocatedblocks(), "log characters": len(log.getvalue())}
                columns[f"iteration {iteration}"] = {name: str(size) for name, size in sizes.items()}
    table("Recurring fault, always watching", columns)


def main():
    parts = {part.__name__: part for part in (speed, memory, scaling, endurance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no CUDA device")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    quieten()
    torch.optim.SGD([torch.zeros(1)], lr=1.0)  # loads once what optimizers import lazily
    hardware = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, {hardware}")
    for name in options.only or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
