"""A layer over the disk that takes what a trial writes, shows it back to that trial, and is then thrown away.

Every Python process that a trial starts loads these modules, so they import nothing but the standard library.
"""

import os

IS_AVAILABLE = os.name == "posix"
