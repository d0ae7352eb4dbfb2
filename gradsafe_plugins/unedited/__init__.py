"""Under `gradsafe run` and `exec`, gives each framework what its adapter would: iterations, accumulation and names.

Each function here is called after the framework's method of the same name, with its result and then its arguments.
What it returns, unless None, replaces that result. follow/frameworks.py lists them.
"""
