"""Importing the hooks where a framework is missing or broken."""

import importlib.util

import forks
import pytest

needs_mmengine = pytest.mark.skipif(not importlib.util.find_spec("mmengine"), reason="needs MMEngine")


def python(code, hidden, cwd):
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden!r}))\n"
    return forks.run("-c", hide + code, cwd=cwd)


def test_without_a_framework_the_error_has_the_install_commands(tmp_path):
    message = python("import gradsafe_plugins.mmcv_hooks", ["mmcv", "mmengine"], tmp_path).stderr.splitlines()[-1]
    assert "FrameworkError" in message
    assert "pip install mmengine" in message and "--no-build-isolation" in message


def test_a_broken_installation_shows_its_own_error(tmp_path):
    (tmp_path / "mmcv.py").write_text("import a_missing_dependency")
    assert "a_missing_dependency" in python("import gradsafe_plugins.mmcv_hooks", ["mmengine"], tmp_path).stderr


@needs_mmengine
def test_with_mmengine_alone_the_optimizer_hook_points_to_the_observer(tmp_path):
    code = """
import gradsafe_plugins.mmcv_hooks
from mmengine.registry import HOOKS
print(HOOKS.build(dict(type="GradSafeHook")).priority)
from gradsafe_plugins.mmcv_hooks import SafeOptimizerHook
"""
    result = python(code, ["mmcv"], tmp_path)
    assert result.stdout == "NORMAL\n"
    assert 'custom_hooks=[dict(type="GradSafeHook")]' in result.stderr.splitlines()[-1]
