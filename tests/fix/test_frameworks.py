"""Scripts that train through a real Trainer, Accelerator or Runner."""

import importlib.metadata
import textwrap

import forks
import pytest
from fix.servers import started_runner

NETWORKS = """\
import torch
from torch import nn

def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

def losses(gen, dis, x):
    fake = gen(x)
    return (dis(fake.detach()) - x).pow(2).mean(), dis(fake).pow(2).mean()

batches = torch.utils.data.DataLoader(torch.randn(400, 4), batch_size=8)
"""


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Import the frameworks once. containment/test_libraries.py has runs that import one themselves."""
    with started_runner(tmp_path_factory.mktemp("server"), (*forks.TRAINERS, *forks.OPEN_MMLAB)) as shared:
        yield shared


def version_of(distribution):
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {distribution}")


def edited(project, text):
    """Return the lines of the first alternative. There must be a safe edit too."""
    project.write("train.py", NETWORKS + textwrap.dedent(text))
    result = project.search()
    assert result.safe and not result.safe.remaining and result.alternatives, project.story(result)
    return [line.strip() for line in project.texts(result.alternatives[0])["train.py"].splitlines()]


def assert_in_order(lines, *wanted):
    start = lines.index(wanted[0])
    assert lines[start : start + len(wanted)] == list(wanted)


def test_lightning_gan_that_already_uses_the_callback(project):
    version_of("lightning")
    lines = edited(
        project,
        """
        import lightning
        from gradsafe_plugins.lightning import GradSafeCallback

        class Gan(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
                self.gen, self.dis = network(), network()

            def configure_optimizers(self):
                return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.gen, self.dis)]

            def training_step(self, x, index):
                opt_g, opt_d = self.optimizers()
                self.zero_grad()
                loss_d, loss_g = losses(self.gen, self.dis, x)
                self.manual_backward(loss_d)
                opt_d.step()
                self.manual_backward(loss_g)
                opt_g.step()

        trainer = lightning.Trainer(max_epochs=9, accelerator="cpu", logger=False, callbacks=[GradSafeCallback()])
        trainer.fit(Gan(), batches)
        """,
    )
    assert_in_order(lines, "self.manual_backward(loss_g, inputs=list(self.gen.parameters()))", "opt_d.step()")


def test_accelerate_gan(project):
    version_of("accelerate")
    lines = edited(
        project,
        """
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        gen, dis = network(), network()
        opt_g, opt_d = (torch.optim.Adam(part.parameters()) for part in (gen, dis))
        gen, dis, opt_g, opt_d, batches = accelerator.prepare(gen, dis, opt_g, opt_d, batches)
        for x in batches:
            opt_g.zero_grad()
            opt_d.zero_grad()
            loss_d, loss_g = losses(gen, dis, x)
            accelerator.backward(loss_d)
            opt_d.step()
            accelerator.backward(loss_g)
            opt_g.step()
        """,
    )
    assert_in_order(lines, "accelerator.backward(loss_g, inputs=list(gen.parameters()))", "opt_d.step()")


def test_mmcv_runner(project):
    is_old = version_of("mmcv").startswith("0.2")
    runner = (
        "Runner(model, lambda model, x, **_: model.train_step(x, None), optimizer, 'work')"
        if is_old
        else "EpochBasedRunner(model, optimizer=optimizer, work_dir='work', logger=logging.getLogger())"
    )
    lines = edited(
        project,
        f"""
        import logging
        import mmcv.runner

        class Head(nn.Module):
            def __init__(self):
                super().__init__()
                self.levels = nn.ModuleList([network(), network()])

            def train_step(self, x, optimizer):
                total = self.levels[0](x).relu()
                total += self.levels[1](x)
                return dict(loss=total.pow(2).mean())

        model = Head()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        runner = mmcv.runner.{runner}
        runner.register_hook(mmcv.runner.OptimizerHook())
        runner.run([batches], [("train", 1)], 9)
        """,
    )
    assert "total = total + self.levels[1](x)" in lines


def test_mmengine_gan_with_optimizer_wrappers(project):
    version_of("mmengine")
    lines = edited(
        project,
        """
        from mmengine.model import BaseModel
        from mmengine.optim import OptimWrapper, OptimWrapperDict
        from mmengine.runner import Runner

        class Gan(BaseModel):
            def __init__(self):
                super().__init__()
                self.gen, self.dis = network(), network()

            def forward(self, x):
                return losses(self.gen, self.dis, x)

            def train_step(self, x, optim_wrapper):
                self.zero_grad()
                loss_d, loss_g = self(x)
                optim_wrapper["dis"].update_params(loss_d)
                optim_wrapper["gen"].update_params(loss_g)
                return {}

        model = Gan()
        wrappers = {n: OptimWrapper(torch.optim.SGD(getattr(model, n).parameters(), lr=0.1)) for n in ("gen", "dis")}
        Runner(
            model,
            "work",
            train_dataloader=batches,
            train_cfg=dict(by_epoch=True, max_epochs=9),
            optim_wrapper=OptimWrapperDict(**wrappers),
            randomness=dict(seed=0),
        ).train()
        """,
    )
    assert_in_order(
        lines,
        "self.dis.requires_grad_(False)",
        'optim_wrapper["gen"].update_params(loss_g)',
        "self.dis.requires_grad_(True)",
        'optim_wrapper["dis"].update_params(loss_d)',
    )
