"""A user's test suite, which test_plugin.py copies and runs under the plugin."""

import logging
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gradsafe_plugins import Checker


def hidden():
    return nn.Linear(4, 4)(torch.randn(2, 4)).sigmoid()


def healthy():
    hidden().sum().backward()


def silent():
    h = hidden()
    h.data.mul_(2)
    h.sum().backward()


def loud():
    h = hidden()
    h *= 2
    h.sum().backward()


def expected():
    h = hidden()
    h *= 3
    h.sum().backward()


def uncleared():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()


@pytest.fixture
def trained():
    for _ in range(30):
        healthy()


@pytest.fixture
def faulty_setup():
    silent()


@pytest.fixture
def faulty_teardown():
    yield
    silent()


@pytest.mark.parametrize("case", range(25))
def test_passes_healthy(case):
    healthy()


def test_fails_silent():
    silent()


def test_fails_loud():
    loud()


def test_fails_in_fixture(faulty_setup):
    pass


def test_errs_in_teardown(faulty_teardown):
    pass


def test_fails_by_itself_too():
    silent()
    raise KeyError("its own")


def test_fails_before_skip():
    silent()
    pytest.skip("too late")


def test_fails_refused():
    torch.ones(2, requires_grad=True).add_(1)


@pytest.mark.gradsafe(on_violation="raise")
def test_fails_stopped():
    silent()


@pytest.mark.gradsafe(strcit=True)
def test_errs_in_marker():
    pass


def test_passes_with_a_window_of_its_own(trained, gradsafe_report):
    before = gradsafe_report.checked.iterations
    for _ in range(30):
        healthy()
    assert gradsafe_report.checked.iterations - before >= 20
    assert gradsafe_report.findings == []


def test_passes_unheard(caplog, capsys):
    caplog.set_level(logging.INFO)
    uncleared()
    assert (caplog.text, *capsys.readouterr()) == ("", "", "")


@pytest.mark.gradsafe(fail_on="warning")
def test_fails_on_warning():
    uncleared()


@pytest.mark.gradsafe(fail_on="warning")
def test_fails_at_exit():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()


@pytest.mark.gradsafe(enabled=False)
class TestOptedOut:
    def test_passes(self):
        silent()
        assert not hasattr(torch.Tensor.mul_, "__wrapped__")
        assert not isinstance(type(hidden().grad_fn)._saved_result, property)

    @pytest.mark.gradsafe(enabled=True, fail_on="never")
    def test_passes_reading_the_report(self, gradsafe_report):
        silent()
        assert [finding.rule for finding in gradsafe_report.findings] == ["saved-tensor-mutated"]


@pytest.mark.parametrize("program", [healthy, expected])
def test_passes_expecting(program):
    expectation = pytest.raises(RuntimeError, match="inplace operation") if program is expected else nullcontext()
    with expectation:
        program()


def test_passes_expecting_in_other_words():
    with pytest.raises(RuntimeError) if expected else nullcontext():
        expected()
    case = SimpleNamespace(outcome=pytest.raises(RuntimeError))
    with case.outcome:
        expected()
    with ExitStack() as stack:
        stack.enter_context(pytest.raises(RuntimeError))
        expected()


def test_passes_expecting_from_a_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError):
        pool.submit(expected).result()


def test_passes_catching():
    try:
        expected()
    except RuntimeError:
        return
    pytest.fail("it was repaired")


def test_passes_expecting_a_second_backward():
    loss = hidden().sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_fails_expecting_something_else():
    with pytest.raises(ValueError):
        loud()
        raise ValueError


@pytest.mark.xfail(raises=RuntimeError, strict=True)
def test_xfails():
    loud()


@pytest.fixture(scope="class")
def shared_setup():
    silent()


@pytest.fixture(scope="class")
def shared_teardown():
    yield
    silent()


class TestSharedFixtures:
    @pytest.mark.xfail(reason="something else")
    def test_fails(self, shared_setup):
        raise KeyError

    @pytest.mark.xfail(reason="something else")
    def test_xfails(self, shared_setup, shared_teardown):
        raise KeyError

    @pytest.mark.skip
    def test_errs(self):
        pass


class TestUnit(unittest.TestCase):
    @unittest.expectedFailure
    def test_xfails(self):
        loud()

    def test_fails(self):
        silent()

    def test_passes_expecting(self):
        with self.assertRaisesRegex(RuntimeError, "inplace operation"):
            expected()
        self.assertRaises(RuntimeError, expected)

    @unittest.skip("not today")
    def test_skips(self):
        silent()


def test_fails_under_a_checker_that_it_leaves_running():
    Checker().start()
    silent()


def test_passes_after_it(gradsafe_report):
    assert (gradsafe_report.findings, gradsafe_report.checked.backwards) == ([], 0)


@pytest.fixture(scope="class")
def lasting():
    with Checker() as checker:
        yield checker


class TestUnderLastingChecker:
    def test_fails(self, lasting):
        silent()

    def test_passes(self, lasting):
        healthy()
        assert lasting.active and len(lasting.report.findings) == 1

    def test_fails_again(self, lasting):
        silent()


def test_passes_gradcheck_then_gradgradcheck(gradsafe_report):
    def attention(query, key):
        return (query @ key.t()).softmax(1) @ key

    inputs = [torch.randn(3, 4, dtype=torch.double, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(attention, inputs) and torch.autograd.gradgradcheck(attention, inputs)
    assert gradsafe_report.findings == []


@pytest.mark.gradsafe(on_violation="warn")
def test_passes_with_a_finding_under_warn(gradsafe_report):
    silent()
    assert [finding.outcome for finding in gradsafe_report.findings] == ["flagged"]


@pytest.mark.gradsafe(on_violation="warn", fail_on="error")
def test_fails_under_warn_with_a_gate():
    silent()
