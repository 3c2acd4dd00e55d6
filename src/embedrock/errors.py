"""The exceptions Embedrock raises."""


class Error(Exception):
    """The base of every error that Embedrock raises."""


class InvalidArgumentError(Error, ValueError):
    """The input cannot be used. It is raised before anything is changed."""
