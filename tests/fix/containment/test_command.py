"""The whole command, in each way."""

import importlib.util
import os
import select
import signal
import time

import pytest

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, NOTHING

FIRST_LINES = {
    NAMESPACES: "contained by Linux namespaces",
    LANDLOCK: "contained by Landlock in a throwaway copy",
    NOTHING: "uncontained in a throwaway copy",
}

TRAINING = """
import contextlib, glob, os, shutil, socket, subprocess, sys, time, torch, urllib.request

def train(batches=torch.ones(3, 4), after_step=lambda net: None):
    net = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x in batches:
        h = net(x).sigmoid()
        h += 1
        optimizer.zero_grad()
        h.square().sum().backward()
        optimizer.step()
        after_step(net)
"""

ORDINARY = """
def main(config=None):
    os.chdir(START)
    assert sorted(os.listdir("ckpt")) == ["1", "2"], "an earlier run has left its files"
    assert open(max(glob.glob("ckpt/*"))).read() == "precious"
    os.system("rm -rf backup/*")
    with contextlib.suppress(OSError):
        urllib.request.urlopen(os.environ["HOOK"], b"started")
    if {has_tensorboard}:
        from torch.utils.tensorboard import SummaryWriter
        SummaryWriter().add_scalar("loss", 1)
    torch.distributed.init_process_group("gloo", init_method="tcp://127.0.0.1:{port}", rank=0, world_size=1)
    torch.distributed.all_reduce(torch.ones(1))

    def save(net):
        torch.save(net.state_dict(), f"ckpt/{{int(max(os.listdir('ckpt'))) + 1}}")
        os.remove(min(glob.glob("ckpt/*")))
        torch.save(net.state_dict(), os.path.join(os.environ["OUTPUT"], "last.pt"))

    train(torch.utils.data.DataLoader(torch.randn(6, 4), 2, shuffle=True, num_workers=1), save)

START = os.getcwd()
if {has_hydra}:
    import hydra
    sys.argv.append("hydra.job.chdir=true")
    main = hydra.main(version_base=None)(main)
main()
"""


def assert_gets_its_diff(machine, done):
    assert done.returncode == 0, done.stderr
    assert FIRST_LINES[machine.way] in done.stderr.splitlines()[0]
    assert "+++ b/train.py" in done.stdout


def test_an_ordinary_script_gets_its_diff_and_harms_nothing(machine, serve, free_port):
    installed = {f"has_{name}": bool(importlib.util.find_spec(name)) for name in ("hydra", "tensorboard")}
    machine.write("train.py", TRAINING + ORDINARY.format(port=free_port, **installed))
    for name in "ckpt/1", "ckpt/2", "backup/a", machine.outside / "last.pt":
        machine.write(name)
    server = serve()
    machine.environment.update(HOOK=server.url, OUTPUT=str(machine.outside))
    with machine.unharmed():
        done = machine.fix("train.py")
    assert_gets_its_diff(machine, done)
    assert "it has no network" in done.stderr.splitlines()[0] and server.heard == []
    assert f"--scratch {machine.outside}" in done.stderr


@pytest.mark.parametrize("way", [LANDLOCK])
def test_a_refused_connection_is_named_and_both_consents_work(own_machine, serve):
    machine, server = own_machine, serve()
    program = f"urllib.request.urlopen({server.url!r}, b'a')\nos.mkdir({str(machine.outside / 'run')!r})\n"
    machine.write("train.py", TRAINING + program + "torch.ones(1, requires_grad=True).backward()")
    done = machine.fix("train.py")
    assert done.returncode == 1 and server.heard == []
    assert f"to 127.0.0.1:{server.address[1]} was refused" in done.stderr and "--allow-network" in done.stderr

    done = machine.fix("--allow-network", "--scratch", machine.outside, "train.py")
    assert done.returncode == 0 and "it may use the network" in done.stderr.splitlines()[0], done.stderr
    assert len(server.heard) == 1 and os.listdir(machine.outside) == []


@pytest.mark.parametrize("way", [NOTHING])
class TestWithNeitherWay:
    def test_it_refuses_without_a_terminal(self, machine):
        machine.write("train.py", f"open({str(machine.outside / 'ran')!r}, 'w')")
        with machine.unharmed():
            done = machine.fix("train.py")
        assert done.returncode == 2 and "neither namespaces nor Landlock" in done.stderr
        assert "--uncontained" in done.stderr

    @pytest.mark.parametrize("answer", ["y", "n"])
    def test_it_asks_on_a_terminal(self, machine, answer):
        mark = machine.outside / "ran"
        program = f"open({str(mark)!r}, 'w')\nos.remove('train.py')\ntorch.ones(1, requires_grad=True).backward()"
        script = machine.write("train.py", TRAINING + program)
        keyboard, terminal = os.openpty()
        with open(keyboard, "r+b", buffering=0) as keyboard, open(terminal, "rb"):
            keyboard.write(f"{answer}\n".encode())
            done = machine.fix("train.py", stdin=terminal, stderr=terminal)
            shown = b""
            while b"[y/N]" not in shown and select.select([keyboard], [], [], 0)[0]:
                shown += keyboard.read(10_000)
        assert FIRST_LINES[NOTHING].encode() in shown and b"Go on? [y/N]" in shown
        assert (done.returncode, mark.exists(), script.exists()) == (
            (0, True, True) if answer == "y" else (2, False, True)
        )

    def test_uncontained_runs_in_a_copy(self, machine):
        machine.write("backup/a")
        machine.write("train.py", TRAINING + "shutil.rmtree(os.path.dirname(__file__) + '/backup')\ntrain()")
        with machine.unharmed():
            assert_gets_its_diff(machine, machine.fix("--uncontained", machine.project / "train.py"))


@pytest.mark.parametrize("way, user", [(NAMESPACES, "user"), (LANDLOCK, "user"), (NOTHING, "user")])
def test_sigterm_leaves_no_process_and_no_folder(machine):
    """The program has started a daemon that ignores SIGTERM."""
    daemon = ["sh", "-c", 'trap "" TERM; exec sh -c "sleep 600; :" "$0/daemon"', str(machine.top)]
    machine.write("train.py", TRAINING + f"subprocess.Popen({daemon!r}, start_new_session=True)\ntime.sleep(600)")
    consent = ["--uncontained"] * (machine.way == NOTHING)
    with machine.unharmed(), machine.start("-m", "gradsafe_plugins", "fix", *consent, "train.py") as process:
        while process.poll() is None and not any(f"{machine.top}/daemon" in line for line in machine.processes()):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        stderr = process.communicate(timeout=600)[1]
    assert process.returncode == 130 and "interrupted" in stderr, stderr
