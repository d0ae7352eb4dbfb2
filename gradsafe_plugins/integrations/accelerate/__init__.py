"""This package follows Accelerate."""
