"""The examples run, and the drop-in configs build their hooks."""

import pathlib
import re

import forks
import pytest

ROOT = pathlib.Path(__file__).parents[2]
CONFIGS = ROOT / "mmcv_hooks" / "configs"


def python(*arguments, cwd):
    result = forks.run(*arguments, cwd=cwd, modules=forks.OPEN_MMLAB)
    return result.returncode, result.stdout + result.stderr


def test_the_example_crashes_alone_and_learns_with_the_hook(tmp_path):
    """tests/manual runs both examples too, but not on mmcv 0.2.16 or 1.3."""
    pytest.importorskip("mmcv.runner")
    example, write = "mmcv_l2norm.py", "x /= norm"
    script = ROOT / "examples" / example
    status, output = python(script, "--stock", cwd=tmp_path)
    assert status != 0 and "modified by an inplace operation" in output

    status, output = python(script, cwd=tmp_path)
    assert status == 0, output
    (line,) = (number for number, text in enumerate(script.read_text().splitlines(), 1) if write in text)
    assert re.search(rf"overwritten +\S*{example}:{line}\b", output)
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    assert last < first / 2


@pytest.mark.parametrize(
    ("config", "package", "has_registry", "build"),
    [
        ("solo.py", "mmcv", False, "runner.OptimizerHook(**config.optimizer_config)"),
        ("mmdet2.py", "mmcv", True, "mmcv.build_from_cfg(config.optimizer_config, runner.HOOKS)"),
        ("mmdet2_fp16.py", "mmcv", True, "runner.Fp16OptimizerHook(**config.optimizer_config, **config.fp16)"),
        ("custom_hook.py", "mmcv", True, "mmcv.build_from_cfg(config.custom_hooks[0], runner.HOOKS)"),
        ("custom_hook.py", "mmengine", False, "mmengine.HOOKS.build(config.custom_hooks[0])"),
    ],
)
def test_a_config_is_enough_in_a_fresh_process(config, package, has_registry, build, tmp_path):
    if hasattr(pytest.importorskip(f"{package}.runner"), "HOOKS") != has_registry:
        pytest.skip("is for another version of mmcv")
    code = f"""
import sys, {package}
from {package} import runner
config = {package}.Config.fromfile(sys.argv[1])
print("findings:", {build}.report.findings)
"""
    status, output = python("-c", code, CONFIGS / config, cwd=tmp_path)
    assert status == 0 and "findings: []" in output, output
