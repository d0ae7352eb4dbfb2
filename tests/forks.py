"""Runs Python programs in forks of a server that has imported torch, which saves seconds for each of them.

A fork has its own arguments, folder, environment and random seeds, and ends as any Python does. It cannot show how
Python starts, what happens before and during the import of torch, or the order of exit handlers, since torch's are
registered first. What was imported is hidden from `gc.get_objects()`. A test of any of that needs a new process.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import py_compile
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

HUNG_AFTER_SECONDS = 600
# Each value of `modules` gets a server of its own, so tests share these. One that is not installed is passed over.
TRAINERS = ("lightning.pytorch", "pytorch_lightning", "accelerate", "transformers.trainer")
OPEN_MMLAB = ("mmcv.runner", "mmengine.runner")

_PRELOADED = ("torch", "torch._dynamo")
_ENVIRONMENT = dict(os.environ)  # before a test has changed it


def run(*words, cwd=None, env=None, modules=(), merges_output=False):
    """Run `python WORDS...`, which name a script, or start with -m or -c. `modules` are imported beforehand too.

    `env` adds variables, or removes those that it sets to None. With `merges_output`, stderr goes to stdout, in order.
    """
    (result,) = run_together(words, [env or {}], cwd, modules, merges_output)
    return result


def run_together(words, environments, cwd=None, modules=(), merges_output=False):
    """Run one process for each dict of added variables. As under torchrun, the first to fail ends the others."""
    words, cwd = list(map(str, words)), os.path.abspath(cwd or ".")
    with tempfile.TemporaryDirectory() as folder:
        launches = [
            {
                "words": words,
                "cwd": cwd,
                "env": {name: value for name, value in {**os.environ, **added}.items() if value is not None},
                "output": os.path.join(folder, str(number)),
                "merges_output": merges_output,
            }
            for number, added in enumerate(environments)
        ]
        statuses = _fork(launches, tuple(modules)) if _may_fork() else _wait(list(map(_spawn, launches)))
        return [
            subprocess.CompletedProcess(words, status, *(path.read_text(encoding="utf-8") for path in _outputs(launch)))
            for launch, status in zip(launches, statuses)
        ]


def _may_fork():
    """Return whether a fork is safe. With a GPU, an import may have started the driver, which no fork survives."""
    return sys.platform == "linux" and not os.path.exists("/dev/nvidiactl")


def _outputs(launch):
    return [Path(f"{launch['output']}.{stream}") for stream in ("stdout", "stderr")]


def _spawn(launch):
    stdout, stderr = _outputs(launch)
    with stdout.open("wb") as stdout, stderr.open("wb") as stderr:
        command = [sys.executable, *["-u"] * launch["merges_output"], *launch["words"]]
        stderr = stdout if launch["merges_output"] else stderr
        return subprocess.Popen(command, cwd=launch["cwd"], env=launch["env"], stdout=stdout, stderr=stderr)


def _wait(processes):
    deadline = time.monotonic() + HUNG_AFTER_SECONDS
    while None in (statuses := [process.poll() for process in processes]):
        if any(statuses) or time.monotonic() > deadline:
            for process in processes:
                process.kill()
        time.sleep(0.01)
    return statuses


def _fork(launches, modules):
    server = _server(modules)
    try:
        print(json.dumps(launches), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())
    except BaseException:
        _server.cache_clear()  # or the next test would read this one's answer
        raise


@functools.lru_cache(maxsize=None)
def _server(modules):
    """Start a server, which ends when this process closes its pipe."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    # Under its own name, this file's frames would pass for the program's in each finding.
    script = py_compile.compile(__file__, os.path.join(folder.name, "server.pyc"), "<frozen forks>")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, script, *_PRELOADED, *modules], env=_ENVIRONMENT, **pipes)
    atexit.register(server.communicate)
    return server


class _Fork:
    """This gives a forked child the two methods of `Popen` that `_wait` needs."""

    def __init__(self, pid):
        self._pid, self._status = pid, None

    def poll(self):
        if self._status is None:
            ended, status = os.waitpid(self._pid, os.WNOHANG)
            if ended:
                self._status = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        return self._status

    def kill(self):
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)


def _serve(modules):
    """Fork for each request. This returns only in a child, with what that is to run."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    del sys.path[0]
    for name in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    sys.stdout.flush()
    gc.freeze()  # a collection in a child would copy every page
    for request in sys.stdin:
        children = []
        for launch in json.loads(request):
            pid = os.fork()
            if not pid:
                answers.close()
                return launch
            children.append(_Fork(pid))
        print(json.dumps(_wait(children)), file=answers, flush=True)
    os._exit(0)


def _enter(launch):
    for number, path in enumerate([os.devnull, *_outputs(launch)]):
        with open(path, "wb" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    if launch["merges_output"]:
        os.dup2(1, 2)
        sys.stdout.reconfigure(line_buffering=True)
    os.chdir(launch["cwd"])
    sys.modules["multiprocessing.process"].ORIGINAL_DIR = launch["cwd"]  # `spawn` looks for the script there
    os.environ.clear()
    os.environ.update(launch["env"])
    sys.path[:0] = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _execute(first, *rest):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        main.__file__ = os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(main.__file__))
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    _launch = _serve(sys.argv[1:])
    _enter(_launch)
    _execute(*_launch["words"])
