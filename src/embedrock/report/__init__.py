"""Presents the results of a run as text, as an HTML page and as charts."""
