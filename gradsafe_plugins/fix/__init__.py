"""Derives source edits from findings, and proves each one by running it."""
