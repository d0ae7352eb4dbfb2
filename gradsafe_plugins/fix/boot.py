"""runner.py runs this script to start worker.py.

Under `python -m`, a file in the working directory could shadow gradsafe's imports, and the frame of `python -c` would
be taken for the user's code. job/boot/ cannot be reused, since it starts a job's checker and a trial must have none.
"""

import os
import sys

if __name__ == "__main__":
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))

    from gradsafe_plugins.fix.worker import main

    main(*sys.argv[1:])
