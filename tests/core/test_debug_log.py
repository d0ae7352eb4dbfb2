"""`GRADSAFE_DEBUG=1` says why gradsafe copied, repaired or stopped."""

import pytest
from loops import Gan, checked, doubled, reentrant, train
from support import line_of

from gradsafe_plugins import GradSafeError


@pytest.fixture
def log(monkeypatch, capsys):
    """Gives the lines that have been logged."""
    monkeypatch.setenv("GRADSAFE_DEBUG", "1")
    prefix = "gradsafe debug: "
    return lambda: [line[len(prefix) :] for line in capsys.readouterr().err.splitlines() if line.startswith(prefix)]


def faulty(net, h):
    y = h.tanh()  # saved
    y *= 2  # written
    return y


def test_a_copy_and_its_repair_each_name_the_save_and_the_write(log):
    checked(train, faulty, "cpu", 1)
    copied, repaired = log()
    assert copied.startswith("copied float32[4, 4]") and repaired.startswith("repaired float32[4, 4]")
    for marker in ("# saved", "# written"):
        assert all(f"test_debug_log.py:{line_of(faulty, marker)}" in line for line in (copied, repaired))


def test_a_stop_gives_its_reason(log):
    with pytest.raises(GradSafeError):
        checked(Gan(judge=reentrant).run, ("early_step", 1))
    lines = log()
    assert lines[-1].startswith("stopped for step-before-backward") and "recomputes" in lines[-1]
    assert not any(line.startswith("repaired") for line in lines)


def test_a_copy_without_room_is_logged(log):
    with pytest.raises(GradSafeError):
        checked(train, faulty, max_copy_mb=0)
    assert log()[0].startswith("found no room to copy float32[4, 4]")


def test_a_healthy_run_logs_nothing(log):
    checked(train, doubled, check_iters=2)
    assert log() == []


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_logged_unless_it_is_asked_for(value, log, monkeypatch):
    monkeypatch.setenv("GRADSAFE_DEBUG", value)
    checked(train, faulty)
    assert log() == []
