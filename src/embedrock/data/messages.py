"""Formats the names, values and counts in warnings and errors."""

import functools
from collections.abc import Callable, Iterable

Warn = Callable[[str], None]
Advance = Callable[[float], None]  # is told the share of some work that is done, from 0 to 1

_LONGEST_QUOTE = 60
_MOST_QUOTED = 45  # Criteo's 40 columns are listed in full


def quote(text: str) -> str:
    """Quote the user's text for a message: shortened, and with its control characters spelled out."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "...")


def quote_all(texts: Iterable[str]) -> str:
    shown = [quote(text) for text in texts] or ["nothing"]
    return ", ".join(shown) if len(shown) <= _MOST_QUOTED else f"{shown[0]} to {shown[-1]} ({len(shown):,} in all)"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def once(warn: Warn) -> Warn:
    """Wrap `warn` so that it says nothing twice, though data may be read twice."""
    return functools.cache(warn)
