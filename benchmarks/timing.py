"""Times modes against a bare run: short shuffled turns, in several sets of fresh processes."""

import gc
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from modes import BARE, COMPARISONS, MODES, from_one_place, quieten, warm_up

TURN = 0.015  # seconds that a mode runs before the next has its turn; at least one iteration
MOST_EXTRA_ROUNDS = 4  # a workload whose iterations are short gets up to this many times the rounds
RESAMPLES = 1000


def ratios(cases, device, rounds, processes):
    """`cases` maps a column to its workload and the names of its modes. Returns the text of each cell."""
    sets = []
    for _ in range(processes):
        # Forked processes inherit a memory layout, so each set descends from a new interpreter.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as host:
            sets.append(host.submit(_time_cases, cases, device, -(-rounds // processes)).result())
    return {
        column: {name: _cell([each[column].get(name) for each in sets]) for name in names}
        for column, (_, names) in cases.items()
    }


def median_with_interval(groups):
    """The pooled median and its 95% interval. Rounds of a process share its luck, so processes are resampled too."""
    draw = random.Random(0).choices
    medians = sorted(
        statistics.median(ratio for group in draw(groups, k=len(groups)) for ratio in draw(group, k=len(group)))
        for _ in range(RESAMPLES)
    )
    tail = RESAMPLES // 40
    return statistics.median(ratio for group in groups for ratio in group), medians[tail], medians[-tail - 1]


def _cell(groups):
    return "{:.3f} ({:.3f} to {:.3f})".format(*median_with_interval(groups)) if all(groups) else "fails"


def _time_cases(cases, device, rounds):
    quieten()
    torch.optim.SGD([torch.zeros(1)], lr=1.0)  # loads once what optimizers import lazily
    found = {}
    for column, (workload, names) in cases.items():
        if workload.preload and device.type == "cpu":
            workload.preload()
        found[column] = _time_case(workload.build, names, device, rounds)
    return found


def _time_case(build, names, device, rounds):
    """The modes take turns in shuffled order, so that the machine's drift hits them alike."""
    context = multiprocessing.get_context("spawn" if device.type == "cuda" else "fork")
    workers, pipes = [], {}
    for name in ("bare", *names):
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=_serve, args=(build, name, device, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
    ready = {name: pipe for name, pipe in pipes.items() if pipe.recv()}

    def turn(name):
        ready[name].send(True)
        return ready[name].recv()

    found = {name: [] for name in ready}
    for _ in range(rounds * max(1, min(MOST_EXTRA_ROUNDS, int(MOST_EXTRA_ROUNDS * TURN / turn("bare"))))):
        times = {name: turn(name) for name in random.sample(list(ready), len(ready))}
        for name, seconds in times.items():
            found[name].append(seconds / times["bare"])
    for pipe in ready.values():
        pipe.send(False)
    for worker in workers:
        worker.join()
    return found


def _serve(build, name, device, requests):
    """One mode in a process of its own, since a checker changes torch for the whole process."""
    mode = MODES.get(name, BARE)
    quieten()
    # A GPU's backward has a thread of its own, and its processes start side by side: both need more than one core.
    if device.type == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.manual_seed(0)
    iterate = from_one_place(build(device, mode.fault))
    with mode.context() as checker:
        try:
            warm_up(iterate, mode, checker)
        except Exception:
            if name not in COMPARISONS:
                raise
            requests.send(False)
            return
        gc.collect()
        requests.send(True)
        watched = checker.report.checked.iterations if mode.closes else 0
        while requests.recv():
            seconds = _seconds_per_iteration(iterate, device)
            assert not mode.closes or checker.report.checked.iterations == watched, f"{mode.label}: the window reopened"
            requests.send(seconds)


def _seconds_per_iteration(iterate, device):
    on_gpu = device.type == "cuda"
    clock = time.perf_counter if on_gpu else time.process_time
    if on_gpu:
        torch.cuda.synchronize(device)
    stamps = [clock()]
    while stamps[-1] - stamps[0] < TURN:
        iterate()
        if on_gpu:
            torch.cuda.synchronize(device)
        stamps.append(clock())
    # A short first iteration mostly refills the caches that the other modes have emptied, which no real run must do.
    timed = stamps[1:] if len(stamps) > 2 else stamps
    return (timed[-1] - timed[0]) / (len(timed) - 1)
