"""Derives source edits from findings, and runs each one to compare it with the repaired program."""
