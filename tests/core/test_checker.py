"""Settings, messages, the report file, nesting, and clean exits."""

import json
import logging
import os
import random
import signal
import subprocess
import sys

import pytest
import torch
from loops import Gan, checked, rules, train
from support import torch_state

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins._torch.hooks import Stack
from gradsafe_plugins._torch.tensors import without_overrides
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.saved.copies import Copies
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.session.window import Window


def faulty(net, h):
    return h.tanh().mul_(2)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"check_iters": 0}, '"all"'),
        ({"check_iters": True}, '"all"'),
        ({"on_violation": "fix"}, "patch, anomaly, raise"),
        ({"strict": "no"}, "True or False"),
        ({"ignore": ["leak"]}, "gradient-leak"),
        ({"ignore": ["gradient-leak:"]}, "rule:path"),
        ({"ignore": 3}, "rule:path"),
        ({"max_copy_mb": -1}, "0 or more"),
    ],
)
def test_a_wrong_setting_names_the_valid_choices(settings, names):
    with pytest.raises(ValueError, match=names):
        Checker(**settings)


def test_an_unwritable_report_path_fails_before_training(tmp_path):
    with pytest.raises(ValueError, match="folder"):
        Checker(report_path=tmp_path).start()


def test_the_report_is_on_disk_at_once_and_after_a_crash(tmp_path):
    path, failure = tmp_path / "report.json", KeyError("the user's own")
    with pytest.raises(KeyError) as raised, Checker(report_path=path):
        train(faulty, iterations=2)
        assert json.loads(path.read_text())["findings"][0]["outcome"] == "repaired"  # its count may lag
        raise failure
    assert raised.value is failure
    saved = json.loads(path.read_text())
    assert (saved["schema"], saved["findings"][0]["count"]) == (1, 2)
    assert saved["findings"][0]["culprit"]["file"].endswith("core/test_checker.py")


def test_a_finding_is_logged_once_and_a_clean_window_in_one_line(caplog):
    with caplog.at_level(logging.INFO, "gradsafe"):
        checked(train, faulty, check_iters=2)
        assert caplog.text.count("error[saved-tensor-mutated]") == 1 and "\x1b" not in caplog.text
        caplog.clear()
        checked(train, lambda net, h: h, check_iters=2)
        closed, last = caplog.messages
        checked(lambda: None)
    assert "2 iterations" in closed and last.endswith(
        "(2 by comparing values, 4 only for writes through PyTorch); clean"
    )
    assert "nothing" in caplog.messages[2] and "clean" not in caplog.messages[2]


def test_code_without_source_is_still_located():
    namespace = {}
    exec(compile("def body(net, h):\n    y = h.tanh()\n    y += 1\n    return y", "<cell>", "exec"), namespace)
    (finding,) = checked(train, namespace["body"])[1].findings
    assert (finding.culprit.file, finding.culprit.line, finding.culprit.source) == ("<cell>", 3, "")


def test_nested_checkers_check_once(tmp_path):
    with Checker() as outer:
        with Checker(report_path=tmp_path / "inner.json") as inner:
            train(faulty)
        assert outer.phase == "watching"
        with pytest.raises(GradSafeError), Checker(on_violation="raise"):
            train(faulty)
    assert inner.report is outer.report and [f.count for f in outer.report.findings] == [7]
    assert json.loads((tmp_path / "inner.json").read_text())["findings"][0]["count"] == 7


@pytest.mark.parametrize(("resume", "count"), [(False, 6), (True, 12)])
def test_a_second_start(resume, count):
    checker = Checker()
    for _ in range(2):
        checker.start(resume)
        train(faulty)
        checker.stop()
    assert [f.count for f in checker.report.findings] == [count]


def test_backward_functions_imported_early_are_seen():
    from torch.autograd import backward, grad

    weight = torch.ones(2, requires_grad=True)
    with Checker() as checker:
        backward(weight.exp().add_(1).sum())
        grad(weight.exp().add_(1).sum(), weight)
    assert rules(checker.report) == ["saved-tensor-mutated"] * 2


def test_a_wrapper_that_someone_wrapped_again_passes_through():
    original = vars(torch.nn.Module)["zero_grad"]
    with Checker() as checker:
        ours = torch.nn.Module.zero_grad
        torch.nn.Module.zero_grad = theirs = lambda self: ours(self)
    try:
        assert torch.nn.Module.zero_grad is theirs
        layer = torch.nn.Linear(1, 1)
        layer(torch.ones(1)).backward()
        layer.zero_grad()
        assert layer.weight.grad is None or not layer.weight.grad.any()
        assert checker.report.checked.backwards == 0
    finally:
        torch.nn.Module.zero_grad = original


@pytest.mark.parametrize(
    ("owner", "hook"),
    [
        *((SavedTensors, name) for name in ("index_new", "before_write", "sweep")),
        *((Gradients, name) for name in ("info", "credit", "note_changes_by_hand", "accept_versions", "unwrap")),
        *((Window, name) for name in ("before_backward", "before_step", "close")),
        (Copies, "take"),
        (Saved, "has_changed"),
    ],
)
def test_a_bug_of_ours_says_so_and_stops_the_run(owner, hook, monkeypatch, tmp_path):
    def broken(*args, **kwargs):
        raise ZeroDivisionError("planted")

    gan = Gan()
    monkeypatch.setattr(owner, hook, broken)
    with pytest.raises(RuntimeError, match=r"bug in gradsafe.*planted"):
        checked(gan.run, ("early_step", 4), check_iters=2, report_path=tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["schema"] == 1


def test_ctrl_c_at_any_moment_leaves_torch_and_the_report_whole(tmp_path):
    """The signal is sent at a counted call, so that each run is interrupted at a known moment."""
    path, before = tmp_path / "report.json", torch_state()

    def run(interrupt_at):
        calls = 0

        def count(frame, event, argument):
            nonlocal calls
            calls += 1
            if calls == interrupt_at:
                sys.setprofile(None)
                os.kill(os.getpid(), signal.SIGINT)

        gan = Gan()
        with Checker(check_iters=2, report_path=path):
            sys.setprofile(count)
            try:
                gan.run(("early_step", 4))
            finally:
                sys.setprofile(None)
        return calls

    run(None)
    total, interrupted = run(None), 0
    for moment in random.Random(0).sample(range(1, total), 25):
        path.unlink()
        try:
            run(moment)
        except KeyboardInterrupt:
            interrupted += 1
        except RuntimeError as error:  # at the very entry of a hook, old torch changes the type
            assert "KeyboardInterrupt" in str(error)
        torch.set_grad_enabled(True)  # torch's own no_grad blocks are not proof against this
        assert torch_state() == before
        assert json.loads(path.read_text())["schema"] == 1
    assert interrupted >= 15  # Python drops an interrupt that lands in a finalizer


@pytest.mark.parametrize("event", ["c_call", "c_return"])
@pytest.mark.parametrize("change", ["push", "pop"])
def test_ctrl_c_beside_a_change_of_the_hooks_leaves_none_on(change, event):
    before, function = torch_state(), getattr(Stack(), change)

    def interrupt(frame, happening, called):
        if happening == event and called is function:
            raise KeyboardInterrupt  # which also ends the profiling

    with pytest.raises(KeyboardInterrupt), Checker():
        loss = torch.ones(1, requires_grad=True).exp()
        sys.setprofile(interrupt)
        try:
            loss.backward()
        finally:
            sys.setprofile(None)
    assert torch_state() == before


def test_ctrl_c_that_cuts_short_our_work_on_a_tensor_leaves_subclasses_working():
    class Marked(torch.Tensor):
        pass

    with pytest.raises(KeyboardInterrupt), Checker():
        without_overrides().__enter__()
        assert type(torch.ones(1).as_subclass(Marked) + 1) is torch.Tensor
        raise KeyboardInterrupt
    assert type(torch.ones(1).as_subclass(Marked) + 1) is Marked


def test_a_forked_worker_is_not_checked():
    class Hooks(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return len(torch_state()["wrappers"])

    with Checker():
        train(faulty, iterations=1)
        assert Hooks()[0] > 0
        assert list(torch.utils.data.DataLoader(Hooks(), num_workers=1, multiprocessing_context="fork")) == [0]


@pytest.mark.parametrize(("extra", "loaded"), [("", "[]"), ("import rich as accelerate;", "['rich']")])
def test_the_core_imports_no_framework(extra, loaded):
    names = ("lightning", "pytorch_lightning", "accelerate", "transformers", "mmcv", "mmengine", "libcst", "rich")
    code = f"import sys; from gradsafe_plugins import Checker; {extra} print([n for n in {names} if n in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == loaded


def test_an_inner_checker_gets_a_full_window():
    with Checker() as outer:
        train(lambda net, h: h, iterations=8)
        with Checker(check_iters=3):
            train(faulty, iterations=8)
    assert [(f.rule, f.outcome, f.count) for f in outer.report.findings] == [("saved-tensor-mutated", "repaired", 8)]


@pytest.mark.parametrize(("always_on", "samples", "later"), [(True, 2, "go on"), (False, 0, "checking ends here")])
def test_the_sampled_iterations_are_counted(always_on, samples, later, caplog):
    with caplog.at_level(logging.INFO, "gradsafe"):
        _, report = checked(train, lambda net, h: h, "cpu", 500, check_iters=2, always_on=always_on)
    assert report.checked.sampled_iterations == samples
    assert caplog.messages[0].endswith(later) and "window" not in caplog.text
