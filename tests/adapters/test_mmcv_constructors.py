"""`type="SafeOptimizerHook"` in code that passes its config straight to a constructor, as SOLO does."""

import json
import pathlib
import socket
import subprocess
import sys

import forks
import pytest
import torch

from gradsafe_plugins.integrations.unedited.frameworks import attach_when_imported

mmcv_runner = pytest.importorskip("mmcv.runner")

from gradsafe_plugins.mmcv_hooks import SafeOptimizerHook, install, uninstall  # noqa: E402

HAS_REGISTRY = hasattr(mmcv_runner, "HOOKS")
needs_mmcv_0 = pytest.mark.skipif(HAS_REGISTRY, reason="needs mmcv 0.2")
INSTALL_LINE = '__import__("gradsafe_plugins.mmcv_hooks").mmcv_hooks.install()\n'

# Builds its hooks in the three ways that SOLO does. As there, only the optimizer hook averages gradients, and
# mixed precision steps a copy of the weights.
TRAIN_SCRIPT = """
import copy, logging, sys, threading, time
import mmcv, torch
import torch.distributed as dist
from mmcv.runner import OptimizerHook
from torch import nn

time.sleep = lambda seconds: None

def average(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad.data.div_(dist.get_world_size()))

class AveragingHook(OptimizerHook):
    def __init__(self, grad_clip=None, coalesce=True):
        self.grad_clip = grad_clip

    def after_train_iter(self, runner):
        runner.optimizer.zero_grad()
        runner.outputs["loss"].backward()
        average(runner.model.parameters())
        self.clip_grads(runner.model.parameters())
        runner.optimizer.step()

class MasterWeightsHook(OptimizerHook):
    def __init__(self, grad_clip=None, loss_scale=1.0):
        self.grad_clip, self.loss_scale = grad_clip, loss_scale

    def before_run(self, runner):
        runner.optimizer.param_groups = copy.deepcopy(runner.optimizer.param_groups)
        runner.model.bfloat16()

    def after_train_iter(self, runner):
        pairs = list(zip(runner.optimizer.param_groups[0]["params"], runner.model.parameters()))
        runner.model.zero_grad()
        runner.optimizer.zero_grad()
        (runner.outputs["loss"] * self.loss_scale).backward()
        for master, low in pairs:
            if master.grad is None:
                master.grad = torch.empty_like(master)
            master.grad.copy_(low.grad).div_(self.loss_scale)
        self.clip_grads([master for master, _ in pairs])
        runner.optimizer.step()
        for master, low in pairs:
            low.data.copy_(master.data)

class Net(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.fine, self.coarse, self.faulty = nn.Linear(4, 8), nn.Linear(4, 8), faulty

    def forward(self, batch):
        total = self.fine(batch).relu()
        if self.faulty:
            total += self.coarse(batch)
        else:
            total = total + self.coarse(batch)
        return total.float().pow(2).mean()

config, path = mmcv.Config.fromfile(sys.argv[1]), sys.argv[2]
copy.deepcopy(config._cfg_dict)
rank = 0
if path == "distributed":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    hook = AveragingHook(**config.optimizer_config)
elif path == "fp16":
    hook = MasterWeightsHook(**config.optimizer_config, loss_scale=512.0)
else:
    hook = config.optimizer_config
torch.manual_seed(0)
model = Net(faulty=rank in config.faulty_ranks)
torch.manual_seed(rank)
batches = list(torch.randn(8, 6, 4).to(torch.bfloat16 if path == "fp16" else torch.float32))
kind = getattr(mmcv.runner, "EpochBasedRunner", mmcv.runner.Runner)
runner = kind(
    model, lambda model, batch, train_mode: dict(loss=model(batch), num_samples=6),
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), ".", logger=logging.getLogger(),
)
runner.register_training_hooks(dict(policy="fixed"), hook, dict(interval=-1))
runner.run([batches], [("train", 1)], 1)
torch.save(nn.utils.parameters_to_vector(model.parameters()).detach(), f"{sys.argv[1]}.{rank}.pt")
if path == "distributed":
    dist.barrier()
    dist.destroy_process_group()
    threading.Event().wait(0.5)  # a gloo thread that frees its last tensor while Python exits aborts the process
"""


@pytest.fixture(autouse=True)
def _tidy(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("train.py").write_text(TRAIN_SCRIPT)
    yield
    uninstall()


def train(name, path, faulty_ranks=(), first_line="", launcher=(), **hook_options):
    """Run the script on a config, and return each rank's final weights."""
    hook_options["grad_clip"] = {"max_norm": 0.5}
    config = f"{first_line}faulty_ranks = {faulty_ranks!r}\noptimizer_config = {hook_options!r}\n"
    pathlib.Path(f"{name}.py").write_text(config)
    ranks = range(2 if path == "distributed" else 1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    words = ["train.py", f"{name}.py", path]
    if launcher:  # which must notice when the script imports mmcv
        subprocess.run([sys.executable, *launcher, *words], check=True, timeout=240)
    else:
        environments = [{**group, "RANK": str(rank)} if len(ranks) > 1 else {} for rank in ranks]
        results = forks.run_together(words, environments, modules=forks.OPEN_MMLAB)
        assert [result.returncode for result in results] == [0] * len(ranks), [result.stderr for result in results]
    return [torch.load(f"{name}.py.{rank}.pt") for rank in ranks]


def culprits(report_file):
    findings = json.loads(pathlib.Path(report_file).read_text(encoding="utf-8"))["findings"]
    return [(finding["rule"], finding["culprit"]["source"].strip()) for finding in findings]


MUTATION = [("saved-tensor-mutated", "total += self.coarse(batch)")]
SAFE = {"type": "SafeOptimizerHook", "check_iters": 3, "report_path": "report.json"}


@needs_mmcv_0
@pytest.mark.parametrize("path", ["single", "fp16"])
@pytest.mark.parametrize(
    "route", [{"first_line": INSTALL_LINE}, {"launcher": ["-m", "gradsafe_plugins", "run"]}], ids=["line", "command"]
)
def test_one_config_line_or_gradsafe_run_is_enough(path, route):
    (expected,) = train("stock", path)
    (weights,) = train("checked", path, faulty_ranks=[0], **route, **SAFE)
    assert torch.equal(weights, expected)
    assert culprits("report.json") == MUTATION


def test_ranks_keep_their_all_reduce_when_one_alone_is_faulty():
    expected = train("stock", "distributed")
    weights = train("checked", "distributed", faulty_ranks=[1], first_line=INSTALL_LINE, **SAFE)
    assert torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], expected[0])
    assert (culprits("report.rank0.json"), culprits("report.rank1.json")) == ([], MUTATION)


def make_subclass():
    class Scaling(mmcv_runner.OptimizerHook):
        def __init__(self, scale, grad_clip=None):
            super().__init__(grad_clip)
            self.scale = scale

    return Scaling


def test_subclasses_from_before_and_after_install_become_safe():
    earlier = make_subclass()
    install()
    for subclass in (earlier, make_subclass()):
        hook = subclass(3, type="SafeOptimizerHook", grad_clip={"max_norm": 1}, strict=True)
        assert isinstance(hook, SafeOptimizerHook) and isinstance(hook, subclass)
        assert (hook.scale, hook.grad_clip, hook.checker.settings.strict) == (3, {"max_norm": 1}, True)


def test_other_uses_of_the_constructors_are_unchanged():
    install()
    assert type(mmcv_runner.OptimizerHook()) is mmcv_runner.OptimizerHook
    with pytest.raises(TypeError, match="'type'"):
        mmcv_runner.OptimizerHook(type="SaveOptimizerHook")


def test_uninstall_restores_every_class():
    classes = [mmcv_runner.OptimizerHook, make_subclass()]
    before = [dict(vars(each)) for each in classes]
    install()
    install()
    later = make_subclass()
    uninstall()
    assert [dict(vars(each)) for each in classes] == before
    with pytest.raises(TypeError, match="'type'"):
        later(3, type="SafeOptimizerHook")


@pytest.mark.skipif(not hasattr(mmcv_runner, "GradientCumulativeFp16OptimizerHook"), reason="needs a later mmcv")
@pytest.mark.filterwarnings("ignore:.*GradScaler")
def test_the_top_level_fp16_of_mmdet_2():
    install()
    hook = mmcv_runner.Fp16OptimizerHook(
        type="SafeOptimizerHook", cumulative_iters=2, loss_scale=512.0, distributed=False
    )
    assert isinstance(hook, SafeOptimizerHook) and isinstance(hook, mmcv_runner.GradientCumulativeFp16OptimizerHook)
    assert (hook.cumulative_iters, hook.distributed) == (2, False)


def test_gradsafe_run_touches_only_an_old_mmcv_and_only_meanwhile():
    constructor = mmcv_runner.OptimizerHook.__init__
    with attach_when_imported(lambda: False):
        assert (mmcv_runner.OptimizerHook.__init__ is constructor) == HAS_REGISTRY
    assert mmcv_runner.OptimizerHook.__init__ is constructor


@needs_mmcv_0
def test_gradsafe_run_waits_for_the_script_to_import_mmcv():
    code = """
import sys
from gradsafe_plugins.integrations.unedited.frameworks import attach_when_imported
finders = list(sys.meta_path)
with attach_when_imported(lambda: False):
    assert not {"mmcv", "torch"} & set(sys.modules)
    import gradsafe_plugins.mmcv_hooks  # so it is our own package that first imports mmcv
    from mmcv.runner import OptimizerHook
    assert type(OptimizerHook(type="SafeOptimizerHook")).__name__ == "SafeOptimizerHook"
assert sys.meta_path[: len(finders)] == finders
"""
    subprocess.run([sys.executable, "-c", code], check=True)
