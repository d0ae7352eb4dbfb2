"""This package holds what the processes of a job share. A job is one `gradsafe run` or `gradsafe exec`.

The command makes a `Job` (folder.py) from its settings (config.py), and starts the program (launch.py, command.py).
Each child finds the job in its environment (process.py, boot/), and the command joins their reports (verdict.py).
The checker of each process is started by integrations/unedited.
"""

import os

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")  # holds the job's sitecustomize.py
