"""This package keeps what is known about the training loop: backwards, clips, steps, gradients and ranks.

session/ reports each event to it, saved/ adds the saved tensors that each backward needed, and the rules read the
result through `Loop`. Start with `events.py`, then `gradients.py`.
"""
