"""Reads iterations, accumulation and names from each framework's objects. Imports none of the frameworks.

The adapters call the functions that take a checker. The others are handlers for `gradsafe run` and `exec`, which
follow/frameworks.py lists: each is called after the framework's method of the same name, with its result and then its
arguments. What it returns, unless None, replaces that result.
"""
