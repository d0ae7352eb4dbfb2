"""`gradsafe run` on programs that train, each in a new process."""

import signal
import textwrap

import forks
import pytest

from gradsafe_plugins import Settings
from gradsafe_plugins.explanations import explanation_of
from gradsafe_plugins.report.storage import read_report

TRAIN = """
import torch

def train(batches=(torch.ones(2, 4),) * 3):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        score = model(batch).sigmoid()
        score *= 2
        score.sum().backward()
        optimizer.step()
    print(model.weight.tolist())
"""


def program(before="", after="train()"):
    return textwrap.dedent(before) + TRAIN + textwrap.dedent(after)


def rules_in(path):
    return [finding.rule for finding in read_report(path).findings]


def test_a_faulty_script_trains_like_the_corrected_one(write, gradsafe, tmp_path):
    script = write("train.py", program(after="import os; os.mkdir('run'); os.chdir('run'); train()"))
    write("corrected.py", program().replace("score *= 2", "score = score * 2"))

    result = gradsafe("run", "--report", "report.json", "train.py")

    assert result.returncode == 0, result.stderr
    assert result.stdout == forks.run(tmp_path / "corrected.py").stdout
    assert result.stderr.count("error[saved-tensor-mutated]") == 1
    assert "\x1b" not in result.stderr
    (finding,) = read_report(tmp_path / "report.json").findings
    assert script.read_text().splitlines()[finding.culprit.line - 1].strip() == "score *= 2"
    assert [frame.function for frame in finding.culprit.stack] == ["<module>", "train"]


@pytest.mark.preloaded
def test_a_stopped_module_fails_and_leaves_its_report(write, gradsafe, tmp_path):
    write("train.py", program())
    result = gradsafe("run", "--on-violation", "raise", "--report", "report.json", "-m", "train")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("error[saved-tensor-mutated]") == 1
    (finding,) = read_report(tmp_path / "report.json").findings
    assert finding.outcome == "stopped"
    assert [frame.function for frame in finding.culprit.stack] == ["<module>", "train"]


def test_every_setting_reaches_the_checker(write, gradsafe, tmp_path):
    write(
        "train.py",
        "from gradsafe_plugins.checker import active_checker\n"  # so it is our own module that first imports torch
        "import torch\nprint(active_checker().settings)",
    )
    flags = "--check-iters all --on-violation anomaly --strict --ignore stale-graph --ignore gradient-leak:a.py:3"
    baseline = write("b.json", '{"schema": 1, "findings": []}')
    more = "--report r.json --max-copy-mb 0.5 --no-always-on --baseline b.json"
    result = gradsafe("run", *flags.split(), *more.split(), "train.py")

    ignored = "stale-graph", "gradient-leak:a.py:3"
    wanted = Settings("all", "anomaly", True, ignored, str(tmp_path / "r.json"), 0.5, False, str(baseline))
    assert all(getattr(wanted, name) != getattr(Settings(), name) for name in Settings.names())
    assert result.stdout == f"{wanted}\n", result.stderr
    assert "nothing was checked" in result.stderr


def test_the_script_sets_the_environment_before_torch_loads(write, gradsafe, tmp_path):
    before = """
        import os, sys
        assert "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        from torch.autograd import backward
    """
    after = """
        train()
        print(torch.get_num_threads(), type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
    """
    write("train.py", program(before, after))
    result = gradsafe("run", "--report", "report.json", "train.py", env={"OMP_NUM_THREADS": "2"})
    assert result.stdout.endswith("\n1 SourceFileLoader SourceFileLoader\n"), result.stderr
    assert rules_in(tmp_path / "report.json") == ["saved-tensor-mutated"]


@pytest.mark.preloaded
def test_it_checks_when_torch_is_loaded_already(write, python, tmp_path):
    write("train.py", program())
    python("-c", "import torch, gradsafe_plugins.cli as cli; cli.main(['run', '--report', 'report.json', 'train.py'])")
    assert rules_in(tmp_path / "report.json") == ["saved-tensor-mutated"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.preloaded
def test_dataloader_workers_load_a_dataset_of_the_script(method, write, gradsafe):
    after = f"""
        class Ones(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return torch.zeros(4).add_(1)

        if __name__ == "__main__":
            train(torch.utils.data.DataLoader(Ones(), 2, num_workers=1, multiprocessing_context={method!r}))
            train()
    """
    write("train.py", program(after=after))
    result = gradsafe("run", "train.py")
    assert result.returncode == 0, result.stderr
    from_workers, from_memory = result.stdout.splitlines()
    assert from_workers == from_memory
    assert result.stderr.count("gradsafe: checked") == 1


def test_the_users_exception_passes_through_our_wrappers_unchanged(write, python, gradsafe, tmp_path):
    write("train.py", "import torch\ntorch.ones(2).add_(torch.ones(3))")
    bare, ours = python("train.py"), gradsafe("run", "--report", "report.json", "train.py")
    assert ours.returncode == bare.returncode == 1
    assert bare.stderr in ours.stderr
    assert rules_in(tmp_path / "report.json") == []


@pytest.mark.preloaded
def test_ctrl_c_leaves_the_report_and_dies_of_the_signal(write, gradsafe, tmp_path):
    write("train.py", program("import signal", "train()\nsignal.raise_signal(signal.SIGINT)"))
    result = gradsafe("run", "--report", "report.json", "train.py")
    assert result.returncode == -signal.SIGINT
    assert result.stderr.count("Traceback") == 1
    assert read_report(tmp_path / "report.json").findings[0].count == 3


@pytest.mark.preloaded
def test_a_warning_decided_at_exit_fails_a_strict_run(write, gradsafe):
    write("train.py", explanation_of("optimizer-never-steps").wrong)
    result = gradsafe("run", "--strict", "train.py")
    assert result.returncode == 1
    assert result.stderr.count("[optimizer-never-steps]") == 1


def test_a_program_without_torch_gets_a_report_that_says_so(write, gradsafe, tmp_path):
    write("train.py", "print('hello')")
    result = gradsafe("run", "--report", "report.json", "train.py")
    assert "nothing was checked" in result.stderr
    assert read_report(tmp_path / "report.json").checked.backwards == 0


@pytest.mark.preloaded
def test_training_that_outlives_the_script_in_a_thread_is_checked(write, gradsafe, tmp_path):
    after = "threading.Thread(target=lambda: (threading.main_thread().join(), train())).start()"
    write("train.py", program("import threading", after))
    result = gradsafe("run", "--report", "report.json", "train.py")
    assert rules_in(tmp_path / "report.json") == ["saved-tensor-mutated"], result.stderr


def test_torch_imported_by_another_thread_is_named_as_a_blind_spot(write, gradsafe):
    write("torch.py", "")
    write("train.py", "import threading\nthreading.Thread(target=__import__, args=['torch']).start()")
    assert "1 blind spot (torch was not first imported by the main thread" in gradsafe("run", "train.py").stderr


def test_a_write_with_out_is_repaired_in_code_that_gc_freeze_hides(write, gradsafe, tmp_path):
    write("scales.py", "import torch\nBY_NAME = {'double': lambda y: torch.mul(y.detach(), 2, out=y.detach())}")
    faulty = program("import gc, scales; gc.freeze()").replace("score *= 2", "scales.BY_NAME['double'](score)")
    write("train.py", faulty)
    write("corrected.py", faulty.replace("sigmoid()", "sigmoid().clone()"))
    result = gradsafe("run", "train.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout == forks.run(tmp_path / "corrected.py").stdout
    assert "scales.py:2" in result.stderr


def test_a_report_folder_that_can_no_longer_be_read_does_not_end_the_training(gradsafe, write, tmp_path):
    (tmp_path / "out").mkdir()
    spoil = "import os, shutil; shutil.rmtree('out'); os.symlink('x' * 300, 'out')\n"  # unreadable also for root
    write("train.py", spoil + "import torch; torch.ones(1, requires_grad=True).exp().backward(); print('trained')")
    result = gradsafe("run", "--report", "out/r.json", "train.py")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "could not write the report" in result.stderr and "Traceback" not in result.stderr
