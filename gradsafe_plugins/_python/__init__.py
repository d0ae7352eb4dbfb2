"""This package holds what gradsafe does to Python itself: it replaces attributes, awaits imports and finds objects."""
