"""Names the columns of files that have no header, and matches wanted names to a file's own."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from embedrock.data.messages import Warn, quote, quote_all
from embedrock.errors import InvalidArgumentError

MAX_COLUMNS = 10_000
_SPARSEST = 100  # cells of a table for each value that it holds

CRITEO_NUMBERS = tuple(f"I{i}" for i in range(1, 14))
CRITEO_CATEGORIES = tuple(f"C{i}" for i in range(1, 27))

ROW_NAMES = "row names"
"""The name for a first column that has no heading. R and pandas write such a column by default."""


def numbered_names(width: int) -> list[str]:
    return [f"column{position}" for position in range(1, width + 1)]


def check_width(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise InvalidArgumentError(f"{where}: there are {count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def common_keys(rows: Sequence[Mapping[Any, Any]], where: str, warn: Warn | None) -> list[Any]:
    """List the keys of these rows, in order. If nearly all of their table would be empty, `warn` and drop rare ones."""
    counts = Counter(itertools.chain.from_iterable(rows))
    if warn and len(counts) * len(rows) > _SPARSEST * counts.total():
        rare = {key: None for key, count in counts.items() if count * _SPARSEST < len(rows)}
        warn(f"{where}: ignored {quote_all(map(str, rare))}, which fewer than one row in {_SPARSEST} has.")
        return [key for key in counts if key not in rare]
    return list(counts)


def check_distinct(names: Iterable[str], where: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidArgumentError(f"{where}: {count} columns are named {quote(name)}.")


def fold(name: str) -> str:
    """Normalise a name for matching: ignore letter case, spaces against underscores, and a leading `#`."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().lstrip("# ").replace("_", " ").split())


def match_names(wanted: Collection[str], present: list[str], path: str) -> dict[str, int]:
    """Return the position in `present` of each wanted name that is there. An exact spelling beats a folded one."""
    exact = {name: position for position, name in enumerate(present)}
    folded: dict[str, list[int]] = {}
    taken = set(wanted)
    for position, name in enumerate(present):
        if name not in taken:
            folded.setdefault(fold(name), []).append(position)
    positions = {}
    for name in wanted:
        candidates = [exact[name]] if name in exact else folded.pop(fold(name), [])  # a column matches only once
        if len(candidates) > 1:
            raise InvalidArgumentError(
                f"{path}: {quote(name)} could be any of the columns {quote_all(present[i] for i in candidates)}."
            )
        if candidates:
            positions[name] = candidates[0]
    return positions
