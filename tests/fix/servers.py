"""Starts the server from which `fix` forks its runs, for the tests that share one, so that each run costs less."""

import contextlib
import os

import pytest

from gradsafe_plugins.fix.containment import NOTHING, Containment
from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.trial import Trial
from gradsafe_plugins.job.launch import Program

SITECUSTOMIZE = """
import contextlib, gc, importlib, os

os.environ["PYTHONPATH"] = {path!r}  # no child of the server's is to run this file
for name in {modules!r}:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
# A collection or a search of the heap in a fork would copy every page of the imported modules.
os.register_at_fork(before=lambda server=os.getpid(): os.getpid() == server and gc.freeze())
"""


@contextlib.contextmanager
def started_runner(folder, modules=()):
    """Yield a runner whose server has imported `modules`, which each run would otherwise import again."""
    path = os.environ.get("PYTHONPATH", "")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE.format(path=path, modules=modules))
    (folder / "empty.py").touch()
    with Runner() as runner:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(folder) + (path and os.pathsep + path))
            runner.run(Trial(Program("empty.py", ()), str(folder), 300, Containment(NOTHING, (str(folder),))))
        yield runner
