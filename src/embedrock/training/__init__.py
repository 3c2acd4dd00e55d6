"""Trains a model from files, in one process or many. `run.train` is the entry point."""
