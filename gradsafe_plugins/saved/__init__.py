"""This package notices when a tensor that is saved for backward is overwritten, and gives backward a copy.

Start with the note in `tensors.py`. `tracker.py` puts the parts together, and session/ switches them on and off.
These terms are used throughout:

- A record (`Saved`) is what autograd holds in place of a saved tensor. Its `Damage` is the write that reached it.
- A callback is Python code that a backward runs, such as a Function or a hook. It waits from its forward until then.
- A key is the address of a storage's C++ object, and an identity is that of a tensor's.
- A serial is a number from one counter that orders all events. A place is a stack of the user's frames.
- A blind spot (`on_blind`) is a line in the report that says what could not be checked.
"""
