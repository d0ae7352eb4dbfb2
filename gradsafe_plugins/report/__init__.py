"""Findings as data, and their text, JSON and HTML forms. Nothing here imports torch."""
