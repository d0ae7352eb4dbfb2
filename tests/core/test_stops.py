"""A stop cannot be lost, even in a program that catches it."""

import contextlib
import logging

import forks
import pytest
import torch
from loops import Gan, Net, doubled, doubled_in_place, outcomes, train

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins.errors import InternalError
from gradsafe_plugins.rules.missing_zero_grad import MissingZeroGrad
from gradsafe_plugins.settings import POLICIES

PYTORCHS_WORDS = "modified by an inplace operation"


@pytest.fixture
def log(caplog):
    """Gives all that gradsafe has said."""
    caplog.set_level(logging.INFO, logger="gradsafe")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "gradsafe")


def last_line(log):
    return log().splitlines()[-1]


def doubled_silently(net, h):
    output = h.tanh()
    output.data.mul_(2)
    return output


def batches_skipped(body, batches):
    model, skipped = Net(body), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(batches):
        with contextlib.suppress(RuntimeError):
            skipped += 1
            optimizer.zero_grad()
            model(torch.ones(4, 4)).sum().backward()
            optimizer.step()
            skipped -= 1
    return skipped


@pytest.mark.parametrize("body", [doubled_in_place, doubled_silently])
@pytest.mark.parametrize("batches", [1, 30])
@pytest.mark.parametrize("strict", [False, True])
def test_a_caught_stop_is_shown_once_and_nothing_follows_from_it(body, batches, strict, log):
    with Checker(on_violation="raise", strict=strict) as checker:
        assert batches_skipped(body, batches) == batches
    assert outcomes(checker.report) == [("saved-tensor-mutated", "stopped")]
    assert log().count("error[saved-tensor-mutated]") == 1
    assert "has not stepped" not in log()
    assert "the run was stopped" in last_line(log)


def test_a_caught_stop_is_shown_while_the_program_still_runs(log):
    with Checker(on_violation="raise"):
        batches_skipped(doubled_in_place, 3)
        assert "error[saved-tensor-mutated]" in log()


def test_a_stop_that_ends_the_run_is_shown_by_its_error_alone(log):
    with pytest.raises(GradSafeError, match=r"error\[saved-tensor-mutated\]"), Checker(on_violation="raise"):
        train(doubled_in_place)
    assert "error[" not in log()


SKIPS_FAILING_BATCHES = """
import torch
weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(30):
    try:
        optimizer.zero_grad()
        weight.exp().add_(1).sum().backward()
        optimizer.step()
    except RuntimeError:
        pass
print("finished")
"""


def test_gradsafe_run_fails_after_a_caught_stop(tmp_path):
    (tmp_path / "train.py").write_text(SKIPS_FAILING_BATCHES)
    process = forks.run("-m", "gradsafe_plugins", "run", "--on-violation", "raise", "train.py", cwd=tmp_path)
    assert (process.returncode, process.stdout) == (1, "finished\n")
    assert process.stderr.count("error[") == process.stderr.count("error[saved-tensor-mutated]") == 1
    assert "warning[" not in process.stderr


FAULTS = {
    "write": lambda: train(doubled_in_place),
    "silent write": lambda: train(doubled_silently),
    "early step": lambda: Gan().run(("early_step", 6)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("policy", [policy for policy in POLICIES if policy != "warn"])
def test_a_stop_has_pytorchs_words(policy, fault):
    settings = {"max_copy_mb": 0} if policy == "patch" else {}  # or it would be repaired
    with pytest.raises(GradSafeError, match=PYTORCHS_WORDS), Checker(on_violation=policy, **settings):
        FAULTS[fault]()


@pytest.mark.parametrize("ending", [None, SystemExit(0)], ids=repr)
def test_a_healthy_run_is_called_clean(ending, log):
    with contextlib.suppress(SystemExit), Checker():
        train(doubled)
        if ending:
            raise ending
    assert last_line(log).endswith("; clean")


@pytest.mark.parametrize("check_iters", [2, 20], ids=["after the window", "in the window"])
@pytest.mark.parametrize("crash", [ValueError("bad batch"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_a_crashed_run_is_not_called_clean(crash, check_iters, log):
    with pytest.raises(type(crash)), Checker(check_iters=check_iters):
        train(doubled)
        raise crash
    assert "clean" not in last_line(log)
    assert type(crash).__name__ in last_line(log)


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_run_with_an_internal_error_is_not_called_clean(is_caught, log, monkeypatch):
    outside, inside = pytest.raises(InternalError, match="planted"), contextlib.nullcontext()
    if is_caught:
        outside, inside = inside, outside
    with outside, Checker():
        train(doubled, iterations=2)
        with inside, monkeypatch.context() as planted:
            planted.setattr(MissingZeroGrad, "before_step", lambda *args: {}["planted"])
            train(doubled, iterations=2)
        train(doubled, iterations=2)
    assert "clean" not in last_line(log)
    assert "a bug of its own" in last_line(log)
