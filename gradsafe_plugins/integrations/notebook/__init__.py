"""The IPython extension, which `%load_ext gradsafe_plugins` loads. See docs/find.md."""
