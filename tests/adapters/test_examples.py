"""The examples for Lightning and Accelerate."""

import logging
import runpy
from pathlib import Path

import pytest

from gradsafe_plugins.integrations.adapter import find_framework, version_of

ROOT = Path(__file__).parents[2]
CRASH = "modified by an inplace operation"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def example(name, framework):
    if not find_framework(framework):
        pytest.skip(f"{framework} is not installed")
    path = ROOT / "examples" / name
    (fault,) = [at for at, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1) if "# the fault" in line]
    return runpy.run_path(str(path))["main"], f"{name}:{fault}"


@pytest.fixture
def console(capsys, caplog, tmp_path, monkeypatch):
    """All that was printed or logged since the last call."""
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "accelerate"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])

    def read():
        text = "".join(capsys.readouterr()) + caplog.text
        caplog.clear()
        return text

    return read


@pytest.mark.parametrize(
    ("name", "rule"), [("lightning_gan.py", "step-before-backward"), ("lightning_mask.py", "saved-tensor-mutated")]
)
def test_lightning_examples(console, name, rule):
    main, fault = example(name, "lightning.pytorch")
    with pytest.raises(RuntimeError, match=CRASH):
        main(["--stock"])
    main([])
    output = console()
    assert f"error[{rule}]" in output
    assert fault in output
    assert "trained on 50 batches" in output


def test_the_projection_example(console):
    main, fault = example("accelerate_projection.py", "accelerate")
    if version_of(find_framework("accelerate"))[:2] == (0, 20):
        pytest.skip("this Accelerate's own end_training() fails without trackers, and with it --stock")
    main(["--stock"])
    stock = console()
    main([])
    output = console()
    assert "error[saved-tensor-mutated]" in output
    assert fault in output
    last_losses = [text.partition("trained on 50 batches, last loss ")[2].split()[0] for text in (stock, output)]
    assert last_losses[0] != last_losses[1]
