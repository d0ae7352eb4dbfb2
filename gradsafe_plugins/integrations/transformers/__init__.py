"""This package connects gradsafe to the Trainer of transformers. The adapter is in callback.py."""

METHODS = {
    "transformers.trainer_callback.CallbackHandler": ("call_event",),
    "transformers.trainer.Trainer": ("train",),
}
