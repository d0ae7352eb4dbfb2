"""What is known about a run: saved tensors, old values, readers and shares of gradient. It installs no tap."""
