import os
import textwrap
from dataclasses import replace

import pytest
from fix.servers import started_runner

from gradsafe_plugins.fix import search
from gradsafe_plugins.fix.containment import NOTHING, Containment
from gradsafe_plugins.fix.runner import Runs
from gradsafe_plugins.fix.trial import Trial
from gradsafe_plugins.job.launch import Program


@pytest.fixture(scope="package")
def runner(tmp_path_factory):
    with started_runner(tmp_path_factory.mktemp("server")) as shared:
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

    def search(self, target="train.py", is_module=False, runs=60, seconds=300, iterations=4, check=None, **options):
        containment = Containment(NOTHING, (str(self.folder),)).strongest()
        trial = Trial(Program(target, (), is_module), str(self.folder), seconds, containment, iterations=iterations)
        arguments = Runs(self.runner, runs, self.progress.append), replace(trial, **options)
        return search.check(*arguments, check) if check else search.search(*arguments)

    def edited(self, target="train.py", **options):
        """File name -> text after the safe edit, which must leave no finding."""
        result = self.search(target, **options)
        assert result.safe and not result.safe.remaining and not result.stop, self.story(result)
        return self.texts(result.safe)

    def texts(self, fix):
        return {os.path.relpath(path, self.folder): after.decode() for path, (_, after) in fix.files.items()}

    def story(self, result):
        return "\n".join([*self.progress, *((str(result.stop), result.stop.output) if result.stop else ())])
