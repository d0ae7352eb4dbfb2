"""Every Python that a trial starts finds this file first on its PYTHONPATH. It may be one without gradsafe."""

import os
import sys


def _enter_layer(home):
    sys.path.insert(0, os.path.normpath(os.path.join(_here, *[os.pardir] * 4)))
    try:
        import gradsafe_plugins  # noqa: F401
    finally:
        del sys.path[0]
    from gradsafe_plugins.fix.scratch.entering import enter

    enter(home)


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
if sys.version_info >= (3, 8) and os.environ.get("GRADSAFE_SCRATCH"):
    _enter_layer(os.environ["GRADSAFE_SCRATCH"])
_this = sys.modules.pop(__name__)
import sitecustomize  # noqa: E402, F401  The user's own. Python expects the ImportError if there is none.
