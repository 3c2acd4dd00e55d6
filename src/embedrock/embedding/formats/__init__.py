"""Converts an engine's state to and from the forms in which it is stored."""
