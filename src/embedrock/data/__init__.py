"""Turns the user's data into batches of ids. Each folder imports only those listed before it.

`sources` reads any format as chunks of Arrow columns. `columns` learns an `Encoder` from the chunks. `dataset` encodes
them as `Examples`, and keeps those on disk for the training loop.
"""
