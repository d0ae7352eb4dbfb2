"""Messages among real progress bars: on a pseudo-terminal, in a log file and through a pipe."""

import contextlib
import itertools
import os
import re
import subprocess
import sys

import pytest

from gradsafe_plugins.integrations.adapter import find_framework

pty, termios, fcntl = map(pytest.importorskip, ("pty", "termios", "fcntl"))

WIDTH = 300
HAS_LIGHTNING = bool(find_framework("lightning"))
# One start of torch serves all. Each scene runs in a child, with its output where the test has asked.
PROGRAM = """
import logging, os, sys, torch
from gradsafe_plugins import Checker

def overwrite(weight):
    x = weight.exp()
    x.mul_(2)
    return x.sum()

def train(batches):
    weight = torch.ones(2, requires_grad=True)
    with Checker(check_iters=4) as checker:
        for batch in batches:
            checker.mark_iteration()
            (overwrite(weight) if batch == 1 else weight.exp().sum()).backward()

def printed(form, **options):
    for batch in range(8):
        print(form.format(f"bar {batch + 1}/8"), flush=True, **options)
        yield batch
    print()

def tqdm_bar():
    from tqdm import tqdm
    train(tqdm(range(8), desc="bar", mininterval=0))

def logged_under_tqdm():
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    tqdm_bar()

def rich_bar():
    from rich.progress import MofNCompleteColumn, Progress
    with Progress("bar", MofNCompleteColumn(), auto_refresh=False) as progress:
        train(progress.track(range(8)))

def logged_under_rich():
    logging.basicConfig(format="%(message)s")
    rich_bar()

def return_last():
    train(printed("{} " + "=" * 200, end="\\r"))

def return_first():
    train(printed("\\r{}", end=""))

def no_bar():
    train(range(8))
    import multiprocessing
    assert multiprocessing.get_start_method(allow_none=True) is None

def lightning(bar):
    import lightning.pytorch as pl
    from gradsafe_plugins.lightning import GradSafeCallback
    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))
        def training_step(self, batch, index):
            return overwrite(self.weight) if index == 1 else self.weight.exp().sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    callbacks = [GradSafeCallback(check_iters=4), getattr(pl.callbacks, bar)()]
    trainer = pl.Trainer(max_epochs=1, callbacks=callbacks, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Net(), torch.utils.data.DataLoader(range(8)))

def lightning_tqdm():
    lightning("TQDMProgressBar")

def lightning_rich():
    lightning("RichProgressBar")

with Checker():
    import tqdm
print("ready", flush=True)
for request in sys.stdin:
    scene, path = request.rstrip("\\n").split(" ", 1)
    if scene.startswith("lightning"):
        import gradsafe_plugins.lightning
    if not os.fork():
        output = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        os.dup2(output, 1), os.dup2(output, 2)
        globals()[scene]()
        print("the end", flush=True)
        os._exit(0)
    print(os.wait()[1], flush=True)
"""
SCENES = ["tqdm_bar", "logged_under_tqdm", "rich_bar", "logged_under_rich", "return_last", "return_first"]
SCENES += ["lightning_tqdm", "lightning_rich"] if HAS_LIGHTNING else []


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bars")
    (folder / "scenes.py").write_text(PROGRAM)
    env = {**os.environ, "TERM": "xterm", "COLUMNS": str(WIDTH), "PYTHONIOENCODING": "utf-8"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "scenes.py"], cwd=folder, env=env, text=True, **pipes) as stage:
        assert stage.stdout.readline() == "ready\n"

        @contextlib.contextmanager
        def play(scene, path):
            print(scene, path, file=stage.stdin, flush=True)
            yield
            assert stage.stdout.readline() == "0\n"

        yield play


def on_terminal(play, scene):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, b"".join(n.to_bytes(2, sys.byteorder) for n in (50, WIDTH, 0, 0)))
    with open(ours, "rb", buffering=0) as terminal, play(scene, os.ttyname(theirs)):
        output = terminal.read(1)
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while chunk := terminal.read(4096):
                output += chunk
    return screen_after(output.decode())


def screen_after(output):
    """The lines that a terminal shows in the end."""
    lines, row, column = {}, 0, 0
    for count, command, character in re.findall(r"\x1b\[([?\d;]*)([A-Za-z])|(.)", output, re.DOTALL):
        if command == "A":
            row -= int(count or 1)
        elif command == "K":
            lines[row] = "" if count == "2" else lines.get(row, "")[:column]
        elif character == "\r":
            column = 0
        elif character == "\n":
            row += 1
        elif character:
            row, column = (row + 1, 0) if column == WIDTH else (row, column)
            line = lines.get(row, "").ljust(column)
            lines[row], column = line[:column] + character + line[column + 1 :], column + 1
    return [lines.get(row, "").rstrip() for row in range(max(lines) + 1)]


def in_log_file(play, scene, folder):
    (folder / "log").touch()
    with play(scene, folder / "log"):
        pass
    return (folder / "log").read_bytes().decode().split("\n")


def through_pipe(play, scene, folder):
    os.mkfifo(folder / "pipe")
    with play(scene, folder / "pipe"):
        return (folder / "pipe").read_bytes().decode().split("\n")


def assert_clear_of_the_bar(lines):
    finding, window, last = (at for at, line in enumerate(lines) if re.search(r"error\[|gradsafe: ", line))
    assert re.fullmatch(r"error\[saved-tensor-mutated\]: .* before backward read it", lines[finding])
    assert re.fullmatch("gradsafe: .*; lighter checks go on", lines[window])
    assert re.fullmatch(r"gradsafe: .*\(1 repaired\)", lines[last])
    assert any("8/8" in line for line in lines[window + 1 :])


@pytest.mark.parametrize("scene", SCENES)
def test_on_a_terminal(play, scene):
    lines = on_terminal(play, scene)
    assert_clear_of_the_bar(lines)
    if scene != "return_first":  # a line that the program has begun is kept
        above = itertools.takewhile(lambda line: "lighter checks go on" not in line, lines)
        assert not [line for line in above if re.search(r"\d/8", line)]


@pytest.mark.parametrize("scene", [scene for scene in SCENES if "rich" not in scene])  # rich draws only on a terminal
@pytest.mark.parametrize("capture", [in_log_file, through_pipe])
def test_in_a_log(play, scene, capture, tmp_path):
    assert_clear_of_the_bar(capture(play, scene, tmp_path))


def test_without_a_bar_no_line_is_left_empty(play, tmp_path):
    for lines in (on_terminal(play, "no_bar"), in_log_file(play, "no_bar", tmp_path)[:-1]):
        assert lines[0].startswith("error[") and all(lines)
