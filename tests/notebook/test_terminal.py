"""The extension outside a kernel."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("IPython")


def test_importing_the_package_loads_neither_torch_nor_ipython(python):
    code = "import sys, gradsafe_plugins as g; g.load_ipython_extension; print({'torch', 'IPython'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_the_terminal_takes_a_cell_line_by_line_and_shows_text(tmp_path):
    typed = [
        "%load_ext gradsafe_plugins",
        "import sys; print('torch is loaded:', 'torch' in sys.modules)",
        "%%gradsafe",
        "import torch",
        "x = torch.ones(2, requires_grad=True).exp()",
        "x.mul_(2).sum().backward()",
        "",
        "",
        "gradsafe_report",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", "--no-confirm-exit"],
        input="\n".join(typed) + "\n",
        cwd=tmp_path,
        env={**os.environ, "IPYTHONDIR": str(tmp_path)},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert "torch is loaded: False" in done.stdout
    assert "  overwritten  Cell In[3], line 4 (mul_)\n" in done.stderr and "called from" not in done.stderr
    assert "<Report: 1 iteration; 1 error (1 repaired)>" in done.stdout
