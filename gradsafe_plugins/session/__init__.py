"""This package runs one checked training. `Checker` reaches it through checkers.py, which starts a `Session`.

The session sends each backward to backwards.py, each step to steps.py and each clip to clipping.py. Those feed loop/
and saved/, and then policy.py asks the rules and gives their faults to reporter.py. The *window* (window.py) is the
first iterations, which get every check. controller.py switches to the lighter checks after it.
"""
