"""This package notices when a tensor that is saved for backward is overwritten, and gives backward a copy.

Start with the note in `tensors.py`. `tracker.py` puts the parts together, and session/ switches them on and off.
"""
