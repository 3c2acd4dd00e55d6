"""Which rows a shard holds."""

from typing import Literal, TypeAlias

from embedrock import arguments

Strategy: TypeAlias = Literal["div", "mod"]


def shard_rows(rows: int, num_shards: int, shard_id: int, strategy: Strategy) -> range:
    """Under "div" consecutive rows, and under "mod" every `num_shards`-th. The first shards take the odd rows."""
    num_shards = arguments.integer("num_shards", num_shards, at_least=1, below=2**31)
    shard_id = arguments.integer("shard_id", shard_id, at_least=0, below=num_shards)
    if arguments.choice("sharding_strategy", strategy, ("div", "mod")) == "mod":
        return range(shard_id, rows, num_shards)
    size, odd = divmod(rows, num_shards)
    start = shard_id * size + min(shard_id, odd)
    return range(start, start + size + (shard_id < odd))
