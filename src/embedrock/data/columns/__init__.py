"""Decides what each column holds, and learns how to turn its values into ids or labels."""
