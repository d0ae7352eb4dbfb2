"""Real libraries and trainers in real trials, which read back what they wrote and leave the disk as it was."""

import importlib.util
import json
import os
import shutil
import textwrap
from dataclasses import replace

import pytest
import torch
from support import needs_torch2

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES
from gradsafe_plugins.fix.runner import Runner

SETUP = """\
import os, shutil, torch
from pathlib import Path
from torch import nn
ones = torch.ones(3)
class Faulty(nn.Linear):
    def forward(self, x):
        h = super().forward(x).sigmoid()
        h *= 2
        return h.sum()
"""

# By the modules that they need.
PROGRAMS = {
    "torch": """
        os.rename("last.pt", "previous.pt")
        torch.save(ones, "last.pt")
        os.makedirs("new/é")
        torch.save(ones * 2, Path("new/é/a.pt"))
        os.symlink("new/é/a.pt", "latest.pth")
        for options in [{}, {"mmap": True}] if torch.__version__ >= "2.1" else [{}]:
            assert [torch.load(name, **options)[0] for name in ("previous.pt", "last.pt", "latest.pth")] == [0, 1, 2]
        for module in torch.jit.script(nn.ReLU()), torch.jit.trace(lambda x: x.relu(), ones):
            torch.jit.save(module, "new/script.pt")
            assert torch.jit.load("new/script.pt")(-ones).sum() == 0
        torch.from_file("previous.pt", shared=True, size=4, dtype=torch.uint8).zero_()
        assert Path("previous.pt").read_bytes()[:4] == bytes(4)
        """,
    "numpy": """
        import numpy as np
        np.savez("a", x=[1])
        np.save("b", [2])
        np.savetxt("c", [3])
        np.array([4, 0], "u1").tofile("last.pt")
        np.memmap("last.pt")[1] = 5
        assert [np.load("a.npz")["x"], np.load("b.npy", "r"), np.loadtxt("c")] == [1, 2, 3]
        assert list(np.fromfile("last.pt", "u1")) == [4, 5]
        """,
    "safetensors": """
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file
        os.mkdir("new")
        for name in "last.pt", Path("new/a.safetensors"):
            save_file({"x": ones}, name)
            assert load_file(name)["x"].sum() == 3
        with safe_open(filename="last.pt", framework="pt") as file:
            assert isinstance(file, safe_open) and file.keys() == ["x"]
        """,
    "torch.distributed": """
        store = torch.distributed.FileStore("meeting", 2)  # as behind init_method="file://..."
        store.set("key", "value")
        assert store.get("key") == b"value" and os.path.exists("meeting")
        """,
    "multiprocessing": """
        class Cached(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                torch.save(torch.load("last.pt") + 1, "last.pt")
                return ones
        if __name__ == "__main__":
            for method in "fork", "spawn":
                loader = torch.utils.data.DataLoader(Cached(), num_workers=1, multiprocessing_context=method)
                assert sum(loader).sum() == 6
            assert torch.load("last.pt")[0] == 4
        """,
}

TRAINERS = {
    "pytorch_lightning": """
        import pytorch_lightning as pl
        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Faulty(3, 3)
            def training_step(self, batch, index):
                if self.current_epoch == 2:
                    assert torch.load("out/last.ckpt")["global_step"] >= 2 and len(os.listdir("out")) == 3
                    assert list(Path("lightning_logs/version_0").glob("events.*"))
                self.log("step", float(index))
                return self.net(batch)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        saving = pl.callbacks.ModelCheckpoint("out", save_last=True)
        logger = pl.loggers.TensorBoardLogger(".", "lightning_logs")
        trainer = pl.Trainer(max_epochs=3, callbacks=[saving], logger=logger, log_every_n_steps=1, accelerator="cpu")
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(2, 3)))
        """,
    "transformers": """
        from transformers import AutoModel, PretrainedConfig, Trainer, TrainingArguments
        assert AutoModel.from_pretrained("tiny/bert").config.hidden_size == 2
        class Model(Faulty):
            config = PretrainedConfig()
            def forward(self, x):
                return {"loss": super().forward(x)}
        options = dict(max_steps=3, save_steps=1, save_total_limit=1, report_to="tensorboard", use_cpu=True)
        pushing = dict(push_to_hub=True, hub_model_id="a/b")
        trainer = Trainer(Model(3, 3), TrainingArguments("out", **options, **pushing), train_dataset=[{"x": ones}] * 8)
        trainer.train()
        assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]
        trainer.args.max_steps = 4
        assert trainer.train(resume_from_checkpoint=True).global_step == 4
        trainer.push_to_hub()
        Model.config.push_to_hub("a/b")
        """,
}


@pytest.fixture
def run(own_machine):
    """Runs a program once, beside old checkpoints."""

    def run(runner, text, needs):
        if not all(map(importlib.util.find_spec, needs.split())):
            pytest.skip(f"needs {needs}")
        own_machine.write("train.py", SETUP + textwrap.dedent(text))
        own_machine.write("out/checkpoint-0/model.safetensors", "old")
        torch.save(torch.zeros(3), own_machine.project / "last.pt")
        with own_machine.unharmed():
            outcome = runner.run(own_machine.trial())
        assert (outcome.failure, outcome.has_ended) == ("", True), outcome.output
        return [(finding.culprit.file, finding.culprit.line) for finding in outcome.report.findings]

    return run


def cache_a_model(machine):
    """As the Hub's library leaves one after a download. Its weights are an empty safetensors file."""
    folder, commit = machine.home / ".cache/huggingface/hub/models--tiny--bert", "0" * 40
    config = {"model_type": "bert", "hidden_size": 2, "num_attention_heads": 1, "num_hidden_layers": 0}
    header = json.dumps({"__metadata__": {"format": "pt"}}).encode()
    files = {"config.json": json.dumps(config), "model.safetensors": len(header).to_bytes(8, "little") + header}
    machine.write(folder / "refs/main", commit)
    (folder / "snapshots" / commit).mkdir(parents=True)
    for name, data in files.items():
        machine.write(folder / "blobs" / name, data)
        (folder / "snapshots" / commit / name).symlink_to(f"../../blobs/{name}")


@pytest.mark.parametrize("needs", PROGRAMS)
def test_library(run, shared_runner, needs):
    assert run(shared_runner, PROGRAMS[needs], needs) == []


@pytest.mark.parametrize("needs", TRAINERS)
def test_trainer(own_machine, run, monkeypatch, needs):
    cache_a_model(own_machine)
    monkeypatch.setattr(os, "environ", own_machine.environment)
    with Runner() as runner:
        assert run(runner, TRAINERS[needs], needs) == [(str(own_machine.project / "train.py"), 8)]


def test_the_hub_cache_can_be_read_and_locked(machine):
    if not importlib.util.find_spec("huggingface_hub"):
        pytest.skip("needs huggingface_hub")
    cache_a_model(machine)
    program = """
        from huggingface_hub import constants, hf_hub_download
        Path(constants.HF_HUB_CACHE, ".locks").mkdir()
        print(Path(hf_hub_download("tiny/bert", "config.json")).read_text())
        """
    with machine.unharmed():
        assert json.loads(machine.run(program))["model_type"] == "bert"


@needs_torch2
@pytest.mark.parametrize("way", [LANDLOCK])
def test_a_kernel_is_compiled_once_for_all_trials(own_machine, shared_runner):
    if not (shutil.which("g++") and own_machine.allows(NAMESPACES)):
        pytest.skip("needs a C++ compiler and both ways")
    program = """
        import torch._inductor.config
        torch._inductor.config.cpp.vec_isa_ok = False  # trying out the processor would take most of the time
        assert torch.compile(torch.sin)(torch.zeros(1)) == 0
        print("hits:", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
        """
    own_machine.write("train.py", program)
    first = own_machine.trial()
    second = replace(first, containment=replace(first.containment, way=NAMESPACES))
    for hits, trial in enumerate([first, second]):
        with own_machine.unharmed():
            outcome = shared_runner.run(trial)
        assert not outcome.failure and f"hits: {hits}" in outcome.output, outcome.output
