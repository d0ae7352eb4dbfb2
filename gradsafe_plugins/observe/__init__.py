"""The only code that hooks torch: saves, writes, backward, step and clear events, and call sites."""
