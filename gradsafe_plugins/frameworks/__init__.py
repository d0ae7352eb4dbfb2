"""Reads the objects of each framework, for its adapter and for unedited/. Imports none of the frameworks."""
