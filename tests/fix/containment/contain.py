"""Runs code under a containment as a trial's worker does, but without the wait for torch.

python contain.py CONTAINMENT_AS_JSON CODE ARGUMENTS...
"""

import json
import os
import sys
import tempfile
import traceback

from gradsafe_plugins.fix import trackers
from gradsafe_plugins.fix.containment import Containment, kernel


def run_contained(containment, run, code, arguments):
    project = os.getcwd()
    copy = containment.enter(run)
    os.chdir(copy.path_of(project) if copy else project)
    sys.argv[1:] = map(copy.redirected, arguments) if copy else arguments
    with trackers.switched_off(run):
        exec(code, {"__name__": "__main__"})


def main(settings, code, *arguments):
    containment = Containment(**json.loads(settings))
    kernel.set_option(kernel.CHILD_SUBREAPER)
    with tempfile.TemporaryDirectory() as home, containment.emptying_scratch_folders():
        if child := os.fork():
            status = kernel.wait_for(child)
            kernel.end_descendants()
            return status
        try:
            run_contained(containment, os.path.join(home, "run"), code, arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
