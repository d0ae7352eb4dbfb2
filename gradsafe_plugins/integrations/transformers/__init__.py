"""This package follows the Trainer of transformers."""
