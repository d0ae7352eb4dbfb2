"""Saved tensors: the hooks that record them, the wrappers that see writes, and the copies that repair a backward."""
