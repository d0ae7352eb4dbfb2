"""Leads from a frame or an object to the user's line, name or tensor."""
