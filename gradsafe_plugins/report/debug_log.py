"""With `GRADSAFE_DEBUG=1`, says on standard error why gradsafe copied, repaired or stopped."""

from __future__ import annotations

import os
import sys


def is_debugging() -> bool:
    return os.environ.get("GRADSAFE_DEBUG") == "1"


def debug(message: str, *values: object) -> None:
    if is_debugging():
        print("gradsafe debug:", message % values, file=sys.stderr, flush=True)
