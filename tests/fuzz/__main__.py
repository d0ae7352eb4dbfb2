"""Check gradsafe against random programs. Run as `PYTHONPATH=tests python -m fuzz`."""

import argparse
import gc
import sys

import torch
from fuzz.features import available_on
from fuzz.programs import draw_program
from fuzz.summaries import Tally, describe
from fuzz.verdicts import FAILURES, judge


def device_named(name):
    if name != "second":
        return torch.device(name)
    from second_device import load

    return load()


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="a torch device, or 'second' for the tests' own")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program, its oracle and what happened")
    options = parser.parse_args()
    device = device_named(options.device)
    available = available_on(device)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports much of torch, which should be frozen too
    gc.freeze()
    if options.show is not None:
        verdict = judge(draw_program(options.show, available), device)
        print(describe(verdict))
        return int(verdict.failed)
    tally = Tally()
    for seed in range(options.first_seed, options.first_seed + options.programs):
        tally.add(judge(draw_program(seed, available), device))
    print(tally)
    return int(tally.count(*FAILURES) > 0)


if __name__ == "__main__":
    sys.exit(main())
