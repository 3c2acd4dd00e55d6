"""Reads the user's data, in any format, as chunks of typed Arrow columns."""
