"""`python -m gradsafe_plugins` is the `gradsafe` command."""

import sys

from gradsafe_plugins.cli import main

if __name__ == "__main__":
    sys.exit(main())
