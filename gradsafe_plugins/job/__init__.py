"""This package holds what the processes of a job share. A job is one `gradsafe run` or `gradsafe exec`.

The command makes a `Job` (folder.py) from its settings (config.py), and starts the program (launch.py, command.py).
Each child finds the job in its environment (process.py, boot/), and the command merges their reports into a last
line and an exit status, called the verdict (verdict.py). integrations/unedited starts each process's checker.
"""

import os

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")  # holds the job's sitecustomize.py
