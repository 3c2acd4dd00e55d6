"""Turns the user's data into batches of ids. Each folder imports only those listed before it.

`sources` reads any format as chunks of Arrow columns. `columns` decides how each is read, and turns its values into
tokens and those into ids. `dataset` learns an `Encoder`, and keeps `Examples` on disk for the training loop.
"""
