"""Encodes rows as examples, holds some out for validation, and keeps them on disk for the training loop."""
