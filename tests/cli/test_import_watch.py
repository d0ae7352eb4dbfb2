"""Waiting for the program to import a module."""

import importlib
import sys
import threading

import pytest

from gradsafe_plugins._python.import_watch import after_imports

NAMES = ("awaited_inner", "awaited_outer")


@pytest.fixture
def called(tmp_path, monkeypatch):
    """The modules called back for. The outer one imports the inner, then calls `sys.midway` if there is one."""
    (tmp_path / "awaited_inner.py").write_text("")
    (tmp_path / "awaited_outer.py").write_text("import sys, awaited_inner\ngetattr(sys, 'midway', int)()\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = []
    with after_imports((name, lambda name=name: names.append(name)) for name in NAMES):
        yield names
    for name in NAMES:
        sys.modules.pop(name, None)


def test_each_module_is_called_back_once_and_the_finder_then_leaves(called):
    finders = len(sys.meta_path)
    importlib.import_module("awaited_inner")
    assert (called, len(sys.meta_path)) == (["awaited_inner"], finders)
    importlib.import_module("awaited_outer")
    assert (called, len(sys.meta_path)) == (list(NAMES), finders - 1)


def test_a_failed_import_stays_awaited_and_what_it_loaded_is_called_back(called, monkeypatch):
    monkeypatch.setattr(sys, "midway", lambda: 1 / 0, raising=False)
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("awaited_outer")
    assert called == ["awaited_inner"]
    monkeypatch.delattr(sys, "midway")
    importlib.import_module("awaited_outer")
    assert called == list(NAMES)


def test_a_module_waits_for_its_own_import_and_not_for_another_threads(called, monkeypatch):
    barrier = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(sys, "midway", lambda: (barrier.wait(), barrier.wait()), raising=False)
    thread = threading.Thread(target=importlib.import_module, args=["awaited_outer"])
    thread.start()
    barrier.wait()
    midway = list(called)
    barrier.wait()
    thread.join()
    assert (midway, called) == (["awaited_inner"], list(NAMES))


def test_what_a_failed_adapter_loaded_is_called_back(called, tmp_path, monkeypatch):
    (tmp_path / "lacking.py").write_text("import awaited_inner, a_framework_that_is_not_installed\n")
    monkeypatch.setattr("gradsafe_plugins.__path__", [*sys.modules["gradsafe_plugins"].__path__, str(tmp_path)])
    with pytest.raises(ImportError, match="not_installed"):
        importlib.import_module("gradsafe_plugins.lacking")
    assert called == ["awaited_inner"]
