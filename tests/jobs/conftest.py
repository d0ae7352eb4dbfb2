import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    """Programs can import `jobs.lesson`, meet on loopback, and keep their temporary files where a test can look."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.delenv("MASTER_PORT", raising=False)
