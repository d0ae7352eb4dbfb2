"""This package reads the user's program: its frames, its source, its bytecode and its objects.

It turns what the other packages observe into a line and a name for a finding, and it runs none of the program's code.
Start with places.py, whose `Place` every event carries.
"""
