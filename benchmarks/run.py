"""Measures gradsafe against a bare run, and prints Markdown tables. Run it while nothing else does.

A time is the median ratio with its 95% confidence interval. Trust no digit in which "bare again" differs from 1.
"""

import argparse
import functools
import gc
import io
import itertools
import logging
import os
import shutil
import sys

import callgrind
import plugin_cost
import start_up
import timing
import torch
import workloads
from modes import BARE, COMPARISONS, MODES, from_one_place, quieten, warm_up
from workloads import WORKLOADS, Workload

USUAL_MODES = [name for name in MODES if name != "watching-fault"]
SERIES = {  # the function, the argument that grows, and its size
    "layers": (workloads.deep_mlp, "layers", 50),
    "parameters": (workloads.many_parameters, "size", 200),
    "optimizers": (workloads.many_optimizers, "size", 10),
    "writes": (workloads.buffer_loop, "steps", 100),
}


def chosen_modes(options, usual):
    return list(dict.fromkeys(["control", *(options.mode or usual)]))


def modes_for(workload, names):
    return [name for name in names if workload.has_fault or not MODES[name].fault]


def chosen_workloads(options):
    too_new = () if hasattr(torch, "compiler") else ("checkpoints", "compiled")
    return [WORKLOADS[name] for name in options.workload or WORKLOADS if options.workload or name not in too_new]


def table(title, rows, columns):
    """`rows` maps a row's key to its label, and each column maps the keys to its cells."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for key, label in rows.items():
        print(f"| {label} | {' | '.join(column.get(key, '-') for column in columns.values())} |", flush=True)


def labels(names):
    return {name: MODES[name].label for name in names}


def time_table(title, chosen, names, options):
    cases = {workload.label: (workload, modes_for(workload, names)) for workload in chosen}
    table(title, labels(names), timing.ratios(cases, options.device, options.rounds, options.processes))


def speed(options):
    time_table("Step time / bare", chosen_workloads(options), chosen_modes(options, USUAL_MODES), options)


def instructions(options):
    names = chosen_modes(options, [name for name in USUAL_MODES if name not in COMPARISONS])
    chosen = {name: WORKLOADS[name] for name in options.workload or ["mlp"]}
    columns = {each.label: callgrind.ratios(name, modes_for(each, names)) for name, each in chosen.items()}
    table("Instructions / bare", labels(names), columns)


def scaling(options):
    sized = []
    for name in options.series or SERIES:
        build, argument, base = SERIES[name]
        for size in (base, 10 * base):
            sized.append(Workload(f"{size:,} {name}", functools.partial(build, **{argument: size}), name == "writes"))
    names = chosen_modes(options, ["watching", "always-on", "watching-fault"])
    time_table("Step time / bare, by size", sized, names, options)


def peak_memory(build, mode, device):
    """The most bytes that torch's allocator holds, from building the model until well after the window."""

    def run():
        torch.manual_seed(0)
        iterate = from_one_place(build(device, mode.fault))
        with mode.context() as checker:
            warm_up(iterate, mode, checker)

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
    start = "start_ns" if hasattr(events[0], "start_ns") else "start_us"
    events.sort(key=lambda event: getattr(event, start)())
    return max(itertools.accumulate(event.nbytes() for event in events))


def memory(options):
    names, columns = chosen_modes(options, USUAL_MODES), {}
    for workload in chosen_workloads(options):
        workload.build(options.device, False)()  # so that no mode pays for filling a cache
        bare = peak_memory(workload.build, BARE, options.device)
        column = columns[workload.label] = {}
        for name in modes_for(workload, names):
            try:
                column[name] = f"{peak_memory(workload.build, MODES[name], options.device) / bare:.2f}"
            except Exception:
                if name not in COMPARISONS:
                    raise
                column[name] = "fails"
    table("Peak memory / bare", labels(names), columns)


def endurance(options):
    names = chosen_modes(options, ["always-on", "patched", "watching-fault"])
    columns = {iteration: {} for iteration in (2_000, 10_000, 20_000)}
    for name in names:
        iterate, log = workloads.deep_mlp(options.device, MODES[name].fault, layers=2), io.StringIO()
        handler = logging.StreamHandler(log)
        logging.getLogger("gradsafe").addHandler(handler)
        gc.collect()
        before = sys.getallocatedblocks()
        with MODES[name].context():
            for iteration in range(1, max(columns) + 1):
                iterate()
                if iteration in columns:
                    gc.collect()
                    columns[iteration][name] = f"{sys.getallocatedblocks() - before:,}; {len(log.getvalue()):,}"
        logging.getLogger("gradsafe").removeHandler(handler)
    titled = {f"iteration {iteration:,}": column for iteration, column in columns.items()}
    table("New Python memory blocks; log characters", labels(names), titled)


def start(options):
    rows = {"control": "bare again", "job": "in a job"}
    table("Start-up time / bare", rows, start_up.columns(options.rounds))


def plugin(options):
    rows = {"control": "bare again", "plugin": "`--gradsafe`"}
    table("Milliseconds added to a test", rows, plugin_cost.columns(options.rounds))


def main():
    usual = ["speed", "memory", "scaling", "endurance"]  # instructions need Valgrind
    parts = {part.__name__: part for part in (speed, memory, scaling, endurance, instructions, start, plugin)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", action="append", choices=parts, help="a table to print; this and the next three repeat"
    )
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="a column of speed, memory and instructions"
    )
    parser.add_argument("--series", action="append", choices=SERIES, help="what grows in scaling")
    parser.add_argument("--mode", action="append", choices=MODES, help="a row; the control is always there")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--rounds", type=int, default=30, help="in all; a quick workload gets up to four times as many")
    parser.add_argument("--processes", type=int, help="for each mode; 3 by default, and 2 on CUDA")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if options.processes is None:
        options.processes = 2 if on_gpu else 3
    if on_gpu and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no CUDA device")
    if options.rounds < 2 or options.processes < 1:
        parser.error("--rounds must be at least 2, and --processes at least 1")
    if "instructions" in (options.only or ()) and (on_gpu or not shutil.which("valgrind")):
        parser.error("--only instructions counts on the CPU, and needs Valgrind")
    # Whether glibc returns a large block at each iteration is luck, and moves a process's time by several percent.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers would not survive a fork
    quieten()
    hardware = torch.cuda.get_device_name(options.device) if on_gpu else options.device
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, {hardware}", flush=True)
    for name in options.only or usual:
        parts[name](options)


if __name__ == "__main__":
    main()
