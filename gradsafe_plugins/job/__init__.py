"""Checks every Python process of a `gradsafe run` or `exec`, with no edit to the program.

Each such process loads these modules as it starts, so they import little until it imports torch.
"""

import os

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")  # holds the job's sitecustomize
