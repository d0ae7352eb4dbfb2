"""Connects observers, rules and repairs, and moves them between watching, patched and idle."""
