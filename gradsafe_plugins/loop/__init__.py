"""The training loop: its backwards, clips and steps, and the gradients, optimizers and ranks that they involve."""
