"""Checks every Python process of a `gradsafe run` or `exec`, with no edit to the program.

Each such process loads these modules as it starts, so they import little until it imports torch.
"""
