"""This small program tells `gradsafe exec` which signals went to its whole process group. command.py starts it."""

import os
import shutil
import signal
import sys
import time

_SPREAD_SECONDS = 0.1  # a scheduler signals the processes of a job one by one


def _serve() -> None:
    """Answer the requests "guard PID FOLDER", "got SIGNAL" and "done". Input that ends early means gradsafe died."""
    command, folder = 0, b""
    print(flush=True)
    for line in sys.stdin:
        request, *arguments = line.rstrip("\n").split(" ")
        answer = ""
        if request == "done":
            return
        if request == "guard":
            command, folder = int(arguments[0]), bytes.fromhex(arguments[1])
        else:
            time.sleep(_SPREAD_SECONDS)
            if int(arguments[0]) in signal.sigpending():
                signal.sigwait([int(arguments[0])])
                answer = "yes"
        print(answer, flush=True)
    if command:
        # gradsafe was killed. Send the command SIGTERM, since SIGKILL would leave a launcher's ranks running.
        shutil.rmtree(folder, ignore_errors=True)
        os.kill(command, signal.SIGTERM)


if __name__ == "__main__":
    _serve()
