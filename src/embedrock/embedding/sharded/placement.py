"""Decides which rank holds which rows."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, TypeAlias

from embedrock import arguments
from embedrock.backends.sharding import Ownership
from embedrock.dtypes import as_dtype, float32
from embedrock.embedding.config import FeatureConfig, TableConfig, tables_of
from embedrock.embedding.state.table import Held, random_key
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.rules import Rules

Place: TypeAlias = int | Literal["rows"]

# Both are in units of a rank's even share of the memory. Together they keep every rank within 1.25 shares.
LARGEST_WHOLE = 0.25
MEMORY_SLACK = 1.05


class Placement(Mapping[str, Place]):
    """Maps each table to the rank that holds it whole, or to "rows" if each rank holds a part of its rows.

    Tables not named in `chosen` are split if they are in `split`, or are large and have plain ids. The others go,
    largest first, to the rank with the least traffic among those that have room. Raw keys are split by their hash.
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        ranks: int,
        chosen: Mapping[str, Place] | None,
        split: Collection[str] = (),
    ) -> None:
        self.ranks, self._tables = ranks, tables_of(features)
        self._row_bytes = {name: _row_bytes(table) for name, table in self._tables.items()}
        self._places = self._checked({} if chosen is None else chosen)
        sizes = {name: table.vocabulary_size * self._row_bytes[name] for name, table in self._tables.items()}
        share = sum(sizes.values()) / ranks
        for name, size in sizes.items():
            if name in split or (size > LARGEST_WHOLE * share and self._tables[name].keys is None):
                self._places.setdefault(name, "rows")

        columns = dict.fromkeys(self._tables, 0)
        for feature in features.values():
            columns[feature.table.name] += feature.table.dim * max(feature.max_sequence_length, 1)
        memory = [self.bytes_on(rank) for rank in range(ranks)]
        traffic = [sum(columns[name] for name, place in self._places.items() if place == r) for r in range(ranks)]
        for name in sorted(sizes.keys() - self._places.keys(), key=lambda name: (-sizes[name], name)):
            room = max(MEMORY_SLACK * share - sizes[name], min(memory))
            *_, rank = min((traffic[rank], memory[rank], rank) for rank in range(ranks) if memory[rank] <= room)
            self._places[name] = rank
            memory[rank] += sizes[name]
            traffic[rank] += columns[name]

    def rows(self, table: str, rank: int) -> range:
        """Return the rows of `table` that `rank` holds. There may be none."""
        place, config = self._places[table], self._tables[table]
        if place != "rows":
            return range(config.vocabulary_size if rank == place else 0)
        if config.keys is not None:
            return range(*(config.vocabulary_size * r // self.ranks for r in (rank, rank + 1)))
        start = rank * self._run(table)
        return range(start, min(start + self._run(table), config.vocabulary_size)) or range(0)

    def held_by(self, rank: int) -> dict[str, Held]:
        holders = {name: (rank, self.ranks) for name in self if self[name] == "rows" and self._tables[name].keys}
        return {name: Held(self.rows(name, rank), *holders.get(name, ())) for name in self}

    def bytes_on(self, rank: int) -> int:
        """Return the size of the rows and slots that `rank` holds."""
        return sum(len(self.rows(name, rank)) * self._row_bytes[name] for name in self._places)

    def ownership(self, table: str, seed: int) -> Ownership:
        place, config = self._places[table], self._tables[table]
        holders = (0, self.ranks) if place == "rows" else (place, 1)
        if (keys := config.keys) is not None:
            return Ownership(*holders, None, random_key(seed, table), keys.min_count > 1 or keys.evict == "lfu")
        return Ownership(*holders, config.vocabulary_size, self._run(table))

    def _run(self, table: str) -> int:
        return -(-self._tables[table].vocabulary_size // (self.ranks if self._places[table] == "rows" else 1))

    def __getitem__(self, table: str) -> Place:
        return self._places[table]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        width = max(map(len, [*self, "table"]))
        lines = [f"{'table':{width}} {'rows':>14} {'MB':>12}  place"]
        for name, table in self._tables.items():
            place = f"split, {self._run(name):,} rows a rank" if self[name] == "rows" else f"rank {self[name]}"
            megabytes = table.vocabulary_size * self._row_bytes[name] / 1e6
            lines.append(f"{name:{width}} {table.vocabulary_size:14,} {megabytes:12,.1f}  {place}")
        totals = ", ".join(f"{self.bytes_on(rank) / 1e6:,.1f}" for rank in range(self.ranks))
        return "\n".join([*lines, f"MB on each rank: {totals}"])

    def _checked(self, chosen: Mapping[str, Place]) -> dict[str, Place]:
        arguments.instance("placement", chosen, Mapping, 'a dict of table names to a rank or "rows"')
        places: dict[str, Place] = {}
        for name, place in chosen.items():
            arguments.choice("A table in placement", name, self._tables)
            if isinstance(place, str) and place != "rows":
                raise InvalidArgumentError(f'The place of table {name!r} must be a rank or "rows", but is {place!r}.')
            if place == "rows" and self._tables[name].keys and self._tables[name].vocabulary_size < self.ranks:
                raise InvalidArgumentError(f"Table {name!r} holds fewer keys than there are ranks. Give it a rank.")
            what = f"The rank of table {name!r}"
            places[name] = place if place == "rows" else arguments.integer(what, place, at_least=0, below=self.ranks)
        return places


def _row_bytes(table: TableConfig) -> int:
    dim, *slots = Rules(table.optimizer, table.dim).widths.values()
    return dim * as_dtype(table.dtype).itemsize + sum(slots) * float32.itemsize
