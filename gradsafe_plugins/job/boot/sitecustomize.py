"""Python runs this file as it starts inside a job. It runs the user's own sitecustomize, and then joins the job.

It is a program, which no module of gradsafe imports. A job may start any Python, so it also runs on Python 2.
"""

import atexit
import os
import sys

_NOT_INSTALLED = "a Python without gradsafe imported torch, and was not checked: "


def _join(job_json):
    if sys.flags.ignore_environment:  # PYTHONPATH was ignored, so gradsafe's .pth file has run this file
        from gradsafe_plugins.job.process import ISOLATED

        atexit.register(_note_if_torch_was_used, job_json, ISOLATED)
        return
    try:
        from gradsafe_plugins.integrations.unedited.process import join_inherited_job
    except (ImportError, SyntaxError):
        atexit.register(_note_if_torch_was_used, job_json, _NOT_INSTALLED + sys.executable)
    else:
        join_inherited_job(job_json)


def _note_if_torch_was_used(job_json, blind_spot):
    if "torch" not in sys.modules:
        return
    import json

    try:
        with open(os.path.join(json.loads(job_json)["folder"], str(os.getpid()) + ".note"), "w") as note:
            note.write(blind_spot)
    except EnvironmentError:  # noqa: UP024
        pass  # the job is over


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
sys._gradsafe_boot = sys.modules.pop(__name__)  # Python 2 clears the globals of an unreferenced module
try:
    import sitecustomize  # noqa: F401  The user's own. Python expects the ImportError if there is none.
finally:
    if os.environ.get("GRADSAFE_JOB"):
        _join(os.environ["GRADSAFE_JOB"])
