"""Fixtures that write programs and run them in new processes."""

import os
import subprocess
import sys
import textwrap

import forks
import pytest


@pytest.fixture
def write(tmp_path):
    """Write a file under the test's folder."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def python(tmp_path, request):
    """Run Python in the test's folder: in a new process, or in a fork if the test is marked `preloaded`."""

    def python(*words, env=None):
        # Only `run` of our commands imports torch.
        is_light = words[:2] == ("-m", "gradsafe_plugins") and words[2:3] != ("run",)
        if request.node.get_closest_marker("preloaded") and not is_light:
            return forks.run(*words, cwd=tmp_path, env=env)
        return subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=tmp_path,
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )

    return python


@pytest.fixture
def gradsafe(python):
    return lambda *words, **options: python("-m", "gradsafe_plugins", *words, **options)


@pytest.fixture
def restricted(python):
    """Run the command with some of the restrictions of `restrictions.py`."""
    script = os.path.join(os.path.dirname(__file__), "restrictions.py")
    return lambda names, *words, **options: python(script, names, "-m", "gradsafe_plugins", *words, **options)
