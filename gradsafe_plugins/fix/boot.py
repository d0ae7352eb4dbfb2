"""Starts a worker. Under `-m` the working directory could shadow its imports; `-c` would pass for the user's frame."""

import os
import sys

if __name__ == "__main__":
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))

    from gradsafe_plugins.fix.worker import main

    main(sys.argv[1:])
