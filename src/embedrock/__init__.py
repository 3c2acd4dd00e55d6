"""Embedrock trains large embedding tables on ordinary hardware."""

from embedrock.errors import Error, InvalidArgumentError

__all__ = ["Error", "InvalidArgumentError"]
