"""A training step: the `Engine` interface, its implementation for one process, and what both engines share."""
