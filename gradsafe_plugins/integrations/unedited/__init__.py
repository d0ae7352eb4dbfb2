"""This package checks a program that never mentions gradsafe, as `gradsafe run` and `gradsafe exec` do.

process.py starts a checker in each process of the job, and frameworks.py connects it to the program's framework.
"""
