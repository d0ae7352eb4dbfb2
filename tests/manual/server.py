"""Imports the modules that its arguments name, and then forks once for each Python program that it is asked to run.

Importing torch takes seconds, and most of the manual's programs take far less. Each line of input is a request in JSON,
and each line of output is an exit status.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import threading


def serve():
    for line in sys.stdin:
        if os.fork() == 0:
            os._exit(run(**json.loads(line)))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


def run(words, folder, variables, stdout, stderr):
    """Do what `python WORDS` does, for a script or `-m`, and return the exit status."""
    signal.alarm(600)  # a program that hangs must not hold up the tests for ever
    os.chdir(folder)
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path[0] = folder if is_module else os.path.dirname(os.path.abspath(words[0]))
    status = 0
    try:
        if is_module:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    # The rest of Python's shutdown would only free torch, which is slow.
    threading._shutdown()
    atexit._run_exitfuncs()
    return status


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    print("ready", flush=True)
    serve()
