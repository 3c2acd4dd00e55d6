"""From files to batches of ids.

`files` reads any format as chunks of text, `fitting` learns an `Encoder` from them, and `dataset` keeps the encoded
examples on disk for the training loop.
"""
