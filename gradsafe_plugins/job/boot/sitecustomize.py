"""Every Python that a job starts finds this file first on its path. It may be any Python, however old."""

import os
import sys

_NOT_INSTALLED = "a Python without gradsafe imported torch, and was not checked: "


def _follow_job():
    ticket = os.environ.get("GRADSAFE_JOB")
    if not ticket:
        return
    if sys.flags.ignore_environment:  # only the .pth file can have led here
        import atexit

        from gradsafe_plugins.job.children import ISOLATED

        atexit.register(_admit_to_torch, ticket, ISOLATED)
        return
    try:
        from gradsafe_plugins.job.process import follow_until_exit
    except (ImportError, SyntaxError):
        import atexit

        atexit.register(_admit_to_torch, ticket, _NOT_INSTALLED + sys.executable)
    else:
        follow_until_exit(ticket)


def _admit_to_torch(ticket, text):
    if "torch" not in sys.modules:
        return
    import json

    try:
        with open(os.path.join(json.loads(ticket)["folder"], str(os.getpid()) + ".note"), "w") as note:
            note.write(text)
    except EnvironmentError:  # noqa: UP024
        pass  # the job is over


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
sys._gradsafe_boot = sys.modules.pop(__name__)  # Python 2 empties a module that nothing holds
try:
    import sitecustomize  # noqa: F401  The user's own. Python expects the ImportError if there is none.
finally:
    _follow_job()
