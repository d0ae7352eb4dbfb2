"""This package is the IPython extension that `%load_ext gradsafe_plugins` loads, with its magic `%%gradsafe`."""
