"""Check gradsafe against random programs. Run as `PYTHONPATH=tests python -m fuzz`."""

import argparse
import contextlib
import faulthandler
import gc
import io
import sys
import time

import torch
from fuzz import expectations
from fuzz.features import available_on
from fuzz.programs import draw_program
from fuzz.summaries import Tally, describe, in_one_line
from fuzz.verdicts import FAILURES, judge

from gradsafe_plugins import Checker


def device_named(name):
    if name != "second":
        return torch.device(name)
    from second_device import load

    return load()


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="how many seeds to run")
    parser.add_argument("--first-seed", type=int, default=0, help="where they start, to share a run between processes")
    parser.add_argument("--device", default="cpu", help="a torch device, or 'second' for the tests' own")
    parser.add_argument("--verbose", action="store_true", help="print every seed, to find one that kills the process")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--show", type=int, metavar="SEED", help="print one program, its oracle and what happened")
    mode.add_argument("--record", action="store_true", help="rewrite what CI expects of this torch on this device")
    return parser.parse_args()


def freeze_imports():
    """Hide all that torch and gradsafe import from the garbage collector and the checker's searches of the heap."""
    torch.optim.SGD([torch.zeros(1)], lr=1)
    with contextlib.redirect_stderr(io.StringIO()), Checker():
        pass
    gc.freeze()


def main():
    options = parse_options()
    device = device_named(options.device)
    available = available_on(device)
    faulthandler.enable()
    freeze_imports()
    if options.show is not None:
        verdict = judge(draw_program(options.show, available), device)
        print(describe(verdict))
        return int(verdict.failed)
    seeds = range(options.first_seed, options.first_seed + options.programs)
    tally, lines, start = Tally(), [], time.perf_counter()
    for seed in expectations.CI_SEEDS if options.record else seeds:
        verdict = judge(draw_program(seed, available), device)
        tally.add(verdict)
        lines.append(expectations.line_for(verdict))
        if verdict.failed or options.verbose:
            print(in_one_line(verdict), flush=True)
    print(f"{tally}\n{len(lines) / (time.perf_counter() - start):.1f} programs a second")
    if options.record:
        expectations.write(device, lines)
        print(f"wrote {expectations.path_for(device)}")
    return int(tally.count(*FAILURES) > 0)


if __name__ == "__main__":
    sys.exit(main())
