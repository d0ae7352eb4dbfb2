"""Importing an adapter when its framework is missing, old, broken or installed under one name only."""

import sys
from pathlib import Path

import forks
import pytest

from gradsafe_plugins.integrations.adapter import FrameworkError, find_framework, require_framework

ROOT = Path(__file__).parents[2]

# Hides packages from the import system. What is left of `lightning` or `accelerate` is the kit in the working folder.
HIDE = """
import sys
from importlib.machinery import PathFinder

class WithoutFrameworks(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return super().find_spec(name, [sys.argv[1]] if name in sys.argv[2:] else path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutFrameworks
"""

FIT = """
import importlib
from adapters.conformance import MutatingPyramid, rules
from adapters.lightning_driver import NAMESPACES, fit
from gradsafe_plugins.lightning import GradSafeCallback

callback = GradSafeCallback()
fit(importlib.import_module(NAMESPACES[0]), MutatingPyramid(), callback)
print(NAMESPACES, rules(callback.report))
"""


def last_line(code, hidden, found_in=ROOT):
    """Run `code` with the `hidden` packages looked up in `found_in` alone."""
    script = f"{HIDE}\nsys.path.append({str(ROOT / 'tests')!r})\n{code}"
    result = forks.run("-c", script, found_in, *hidden)
    return (result.stderr if result.returncode else result.stdout).splitlines()[-1]


def test_the_package_imports_no_framework():
    code = """
from gradsafe_plugins import Checker
print(sorted(set(sys.modules) & {"lightning", "pytorch_lightning", "accelerate", "transformers", "mmcv", "mmengine"}))
"""
    assert last_line(code, []) == "[]"


@pytest.mark.parametrize(
    ("adapter", "hidden", "install"),
    [
        ("lightning", ["lightning", "pytorch_lightning"], "lightning>=1.5"),
        ("accelerate", ["accelerate"], "accelerate>=0.20"),
    ],
)
def test_a_missing_framework_gives_the_install_command(adapter, hidden, install):
    error = last_line(f"import gradsafe_plugins.{adapter}", hidden)
    assert f"FrameworkError: gradsafe_plugins.{adapter} needs" in error
    assert error.endswith(f'it is not installed. Install it with: pip install "{install}"')


@pytest.mark.skipif(not find_framework("accelerate"), reason="needs accelerate")
def test_only_the_trainer_callback_needs_transformers():
    code = """
from gradsafe_plugins.accelerate import *
sys.excepthook = sys.__excepthook__  # Accelerate 0.20 installs rich's, which wraps the message
from gradsafe_plugins.accelerate import GradSafeTrainerCallback
"""
    error = last_line(code, ["transformers"])
    assert "FrameworkError: GradSafeTrainerCallback needs transformers" in error


def test_an_old_lightning_is_named(tmp_path):
    (tmp_path / "pytorch_lightning.py").write_text('__version__ = "1.4.9"')
    error = last_line("import gradsafe_plugins.lightning", ["lightning", "pytorch_lightning"], tmp_path)
    assert error.endswith('1.4.9 is installed. Install it with: pip install "pytorch-lightning>=1.5"')


@pytest.mark.parametrize(
    ("kept", "hidden"), [("lightning.pytorch", "pytorch_lightning"), ("pytorch_lightning", "lightning")]
)
def test_each_lightning_namespace_alone(kept, hidden):
    if not find_framework(kept):
        pytest.skip(f"{kept} is not installed")
    assert last_line(FIT, [hidden]) == f"['{kept}'] ['saved-tensor-mutated']"


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ('__version__ = "0.9.1rc1"', FrameworkError, "needs some_framework 1.0 or later, but 0.9.1rc1 is installed"),
        ("import its_missing_dependency", ModuleNotFoundError, "its_missing_dependency"),
    ],
)
def test_an_old_or_broken_framework_is_not_called_missing(tmp_path, monkeypatch, source, error, message):
    (tmp_path / "some_framework.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error, match=message):
        try:
            require_framework("some_framework", (1, 0), adapter="An adapter")
        finally:
            sys.modules.pop("some_framework", None)
