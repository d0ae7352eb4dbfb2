"""One of two gloo ranks. Each collective overwrites a saved tensor, and the results go to collectives.rankN.json."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from loops import checked, close, identical, train

dist.init_process_group("gloo")
RANK = dist.get_rank()


def mean_for_the_log(tensor):
    dist.all_reduce(tensor)  # guilty
    tensor /= 2


def exchange(tensor):
    if RANK:
        dist.recv(tensor, 0)  # guilty
    else:
        dist.send(tensor, 1)


WRITES = {
    "all_reduce, then divide": mean_for_the_log,
    "asynchronous": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),  # guilty
    "broadcast": lambda tensor: dist.broadcast(tensor, 0),  # guilty
    "all_gather": lambda tensor: dist.all_gather(list(tensor.chunk(2)), torch.ones(2, 4)),  # guilty
    "recv": exchange,
}


def body_with(write, protect, start):
    calls = []

    def body(net, h):
        calls.append(None)
        y = (h + RANK).tanh()
        result = y + 0
        if len(calls) > start:
            write(protect(y.detach()))
        return result

    return body


class GathersLate(torch.autograd.Function):
    """It saves a tensor whose values arrive only after its forward."""

    @staticmethod
    def forward(ctx, x):
        total = torch.ones_like(x)
        if RANK:
            dist.recv(torch.zeros(1), 0)
        ctx.work = dist.all_reduce(total, async_op=True)
        ctx.save_for_backward(total)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def gathering_late(net, h):
    y = GathersLate.apply(h)
    if not RANK:
        dist.send(torch.zeros(1), 1)
    y.grad_fn.work.wait()
    return y


results = {}
for name, write in WRITES.items():
    for start in (0, 4):
        got, report = checked(train, body_with(write, lambda tensor: tensor, start), check_iters=2)
        results[f"{name}, from {start}"] = {
            "is_exact": close(got, train(body_with(write, torch.clone, start))),
            "findings": [(it.outcome, "# guilty" in it.culprit.source) for it in report.findings],
        }
got, report = checked(train, gathering_late)
results["correct"] = {"is_exact": identical(got, train(gathering_late)), "findings": report.to_dict()["findings"]}
Path(f"collectives.rank{RANK}.json").write_text(json.dumps(results), encoding="utf-8")
dist.barrier()
