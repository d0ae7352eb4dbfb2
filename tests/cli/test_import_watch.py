"""Waiting for the program to import a module."""

import importlib
import sys

import pytest

from gradsafe_plugins.follow.import_watch import after_imports

NAMES = ("awaited_inner", "awaited_outer")


@pytest.fixture
def called(tmp_path, monkeypatch):
    """The modules called back for. The outer one imports the inner, then fails if `FAIL` is in the environment."""
    (tmp_path / "awaited_inner.py").write_text("")
    (tmp_path / "awaited_outer.py").write_text("import os, awaited_inner\nassert 'FAIL' not in os.environ\n")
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
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(AssertionError):
        importlib.import_module("awaited_outer")
    assert called == ["awaited_inner"]
    monkeypatch.delenv("FAIL")
    importlib.import_module("awaited_outer")
    assert called == list(NAMES)
