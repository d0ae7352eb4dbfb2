"""This package connects the checker to training frameworks, to pytest, to notebooks and to unedited scripts.

Each framework has one package here, with three parts:

- `driver.py` reads the batches, the accumulation and the names from the framework's objects, and tells a checker.
- The adapter is the callback or hook that a user adds. It owns a checker, and hands that to the driver.
- `METHODS` in `__init__.py` lists the framework's methods that are wrapped for a script without an adapter. Each call
  goes to the driver's function of the same name, which tells the checker that `gradsafe run` or `exec` started.

Every process of a job imports each `__init__.py`, so these import nothing. Only an adapter imports its framework.
"""
