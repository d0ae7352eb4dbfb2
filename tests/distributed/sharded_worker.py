"""One rank: `sharded_worker.py RUNS.json`. It makes each of the runs listed there, and writes results.rankN.jsonl.

A run gives the name of a `program`, an `engine`, the program's `arguments`, and the checker's `settings`, which are
null for a run without gradsafe.
"""

import contextlib
import dataclasses
import functools
import gc
import json
import sys
import time
import traceback
from pathlib import Path

import torch.distributed as dist
from distributed import sharded_adapters, sharded_programs

from gradsafe_plugins import Checker, GradSafeError


def make(program, engine, arguments, settings):
    owners, checker = [], contextlib.nullcontext()
    if program.startswith("with_"):
        train = functools.partial(getattr(sharded_adapters, program), engine, settings, owners, **arguments)
    else:
        train = functools.partial(getattr(sharded_programs, program), engine, **arguments)
        if settings is not None:
            checker = Checker(**settings)
            owners.append(checker)
    result = {"weights": None, "error": None, "stopped": False}
    try:
        with checker:
            result["weights"] = train()
    except Exception as error:
        result["stopped"] = type(error) is GradSafeError
        result["error"] = None if result["stopped"] else traceback.format_exc()
    return {**result, "report": dataclasses.asdict(owners[0].report) if owners else None}


def main(runs):
    dist.init_process_group("gloo")
    with open(f"results.rank{dist.get_rank()}.jsonl", "w", encoding="utf-8") as results:
        for run in json.loads(Path(runs).read_text(encoding="utf-8")):
            gc.freeze()  # so that a search of the heap is not slowed by the imports and the earlier runs
            print(json.dumps(make(**run)), file=results, flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # A gloo thread that frees its last tensor while Python exits aborts the process (pytorch/pytorch#190489).
    time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
