"""The exceptions Embedrock raises."""


class Error(Exception):
    """The base class of every error that Embedrock raises.

    Example:
        >>> try:
        ...     er.set_num_threads(0)
        ... except er.Error as error:
        ...     print(error)
        The number of threads must be at least 1 and at most 1024, but is 0.
    """


class InvalidArgumentError(Error, ValueError):
    """The error for input that cannot be used. It is raised before anything is changed, and is also a `ValueError`.

    Example:
        >>> er.risc.sum([1, 2], axis=3)
        Traceback (most recent call last):
        embedrock.errors.InvalidArgumentError: sum: axis = 3 is not in [-1, 1).
    """
