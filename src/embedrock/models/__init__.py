"""Defines the built-in models: what they consist of, how they predict, and how they are stored."""
