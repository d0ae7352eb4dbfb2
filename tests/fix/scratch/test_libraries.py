"""Real libraries and trainers in real trials, which read back what they wrote and leave the disk as it was."""

import importlib.util
import os
import textwrap

import pytest
import torch
from disk import files_in

from gradsafe_plugins.fix.trial import Trial
from gradsafe_plugins.launch import Program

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
    "tokenizers": """
        from tokenizers import Tokenizer, models
        os.mkdir("new")
        Tokenizer(models.WordLevel({"a": 0}, "a")).save("new/tokenizer.json")
        assert Tokenizer.from_file("new/tokenizer.json").get_vocab() == {"a": 0}
        for folder in "new", ".":
            assert Tokenizer(models.BPE({"a": 0}, [])).model.save(folder)
            assert Path(folder, "vocab.json").read_text() == '{"a":0}'
        """,
    "cv2 torchvision": """
        import cv2, torchvision
        from PIL import Image
        os.mkdir("new")
        Image.new("L", (16, 16), 7).save("new/a.png")
        assert cv2.imwrite("b.png", cv2.imread("new/a.png")) and not cv2.imwrite("missing/b.png", cv2.imread("b.png"))
        torchvision.io.write_png(torchvision.io.read_image("b.png"), "c.png")
        video = cv2.VideoWriter("new/a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 1, (16, 16))
        video.write(cv2.imread("c.png"))
        video.release()
        assert Image.open("c.png").getpixel((0, 0)) == (7, 7, 7) and cv2.VideoCapture("new/a.avi").read()[0]
        """,
    "tensorboard": """
        Path("tensorflow.py").write_text("io = 'native code, which cannot be contained'")
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("out") as writer:
            writer.add_scalar("loss", 1)
        assert b"loss" in next(Path("out").glob("events.*")).read_bytes()
        """,
    "h5py": """
        import h5py
        for mode in "wa":
            with h5py.File("last.pt", mode) as file:
                file[mode] = 1
        assert list(h5py.File("last.pt")) == ["a", "w"]
        """,
    "pyarrow": """
        import pyarrow
        with pyarrow.OSFile("last.pt", "wb") as file:
            file.write(b"data")
        assert pyarrow.memory_map("last.pt").read() == b"data"
        from pyarrow import parquet
        table = pyarrow.table({"a": [1]})
        os.mkdir("new")
        for name in "last.pt", "new/a.parquet":
            parquet.write_table(table, name)
            assert parquet.read_table(name) == parquet.ParquetFile(name).read() == table
        assert parquet.read_table("new") == table
        """,
    "soundfile": """
        import soundfile
        os.mkdir("new")
        for name in "last.pt", "new/a.wav":
            soundfile.write(name, [0.5], 8000, format="WAV")
            assert list(soundfile.read(name)[0]) == [0.5]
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
        from transformers import PretrainedConfig, Trainer, TrainingArguments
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
    "hydra": """
        import hydra, logging, sys
        sys.argv.append("hydra.job.chdir=true")
        @hydra.main(version_base=None)
        def main(config):
            logging.warning("started")
            assert os.getcwd().startswith(hydra.utils.get_original_cwd() + "/outputs/")
            assert sorted(os.listdir()) == [".hydra", "train.log"] and "started" in Path("train.log").read_text()
            torch.save(torch.load("../../../last.pt"), "last.pt")
            Faulty(3, 3)(ones).backward()
        main()
        """,
}


@pytest.fixture
def trial(project):
    """Runs a program once, beside old checkpoints."""

    def run(text, needs=""):
        if not all(map(importlib.util.find_spec, needs.split())):
            pytest.skip(f"needs {needs}")
        script = project.write("train.py", SETUP + textwrap.dedent(text))
        project.write("out/checkpoint-0/model.safetensors", "old")
        torch.save(torch.zeros(3), project.folder / "last.pt")
        before = files_in(project.folder)
        outcome = project.runner.run(Trial(Program(str(script)), str(project.folder), 300, iterations=100))
        assert (outcome.failure, outcome.has_ended) == ("", True), outcome.output
        assert files_in(project.folder) == before
        return outcome

    return run


@pytest.mark.parametrize("needs", PROGRAMS)
def test_library(needs, trial):
    trial(PROGRAMS[needs], needs)


@pytest.mark.parametrize("needs", TRAINERS)
def test_trainer(needs, trial, project):
    no_hub = "os.environ['HF_HUB_OFFLINE'] = '1'\n"
    (finding,) = trial(no_hub + textwrap.dedent(TRAINERS[needs]), needs).report.findings
    assert (finding.culprit.file, finding.culprit.line) == (str(project.folder / "train.py"), 8)


def test_a_download_stays_in_its_cache_and_nothing_else_does(trial, project, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    trial(f"""
        torch.hub.set_dir({str(cache)!r})
        assert torch.hub.load_state_dict_from_url(Path("last.pt").absolute().as_uri()).sum() == 0
        torch.hub.download_url_to_file(Path("train.py").absolute().as_uri(), "last.pt")
        torch.save(ones, {str(cache / "checkpoints/last.pt")!r})
        torch.save(ones, {str(cache / "mine.pt")!r})
        """)
    assert os.listdir(cache) == ["checkpoints"]
    assert torch.load(cache / "checkpoints/last.pt").sum() == 0
