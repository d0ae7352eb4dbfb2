"""This package follows Lightning: its Trainer and Fabric."""
