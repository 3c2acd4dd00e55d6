"""Numbers the versions of the rules by which values are read. A model keeps those that it was trained under."""

import enum


class Rules(enum.IntEnum):
    FIRST = 1
    """Those of release 0.1.0, under which a value is its text, with few exceptions."""

    CANONICAL = 2
    """A value has one spelling, whatever its type. Copies of a row stay on one side of the validation split."""


LATEST = max(Rules)
