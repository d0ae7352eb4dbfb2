import os
import subprocess
import sys
import textwrap

import pytest

from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.children import hand_on
from gradsafe_plugins.fix.scratch.folder import ScratchFolder
from gradsafe_plugins.fix.search import Limits, Search
from gradsafe_plugins.launch import Program


@pytest.fixture(scope="package")
def runner():
    with Runner() as shared:
        yield shared


@pytest.fixture
def project(tmp_path, monkeypatch, runner):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path.resolve(), runner)


class Project:
    """A folder with a user's program in it."""

    def __init__(self, folder, runner):
        self.folder = folder
        self.runner = runner
        self.progress = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def search(self, target="train.py", *, ignore=(), is_module=False, **limits):
        limits = Limits(**{"iterations": 4, **limits})
        return Search(self.runner, Program(target, (), is_module), limits, ignore, self.progress.append).run()

    def edited(self, target="train.py", **options):
        """File name -> text after the proven edit."""
        result = self.search(target, **options)
        assert not result.refusal, "\n".join([*self.progress, result.refusal, result.output])
        names = {path: path[len(str(self.folder)) + 1 :] for path in result.files}
        return {names[path]: after.decode() for path, (_, after) in result.files.items()}


@pytest.fixture
def under_layer(tmp_path):
    """Runs code in `tmp_path`, in a Python without torch that is under a scratch layer. Returns what it printed."""
    scratch = ScratchFolder()

    def run(*pieces, **environment):
        environment = {**os.environ, **environment}
        hand_on(Layer(scratch.path), environment)
        words = [sys.executable, "-c", "\n".join(map(textwrap.dedent, pieces))]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    scratch.remove()
