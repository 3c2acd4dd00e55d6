"""Encodes an ordered list of another column's values, oldest first. It shares that column's vocabulary and table."""

import numpy as np

from embedrock.data.columns.kinds.base import Column, Tokens
from embedrock.data.columns.kinds.lists import List
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk


class Sequence(List):
    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        def keep_latest() -> None:
            assert tokens.lengths is not None
            if column.length and (tokens.lengths > column.length).any():
                ages = np.repeat(np.cumsum(tokens.lengths), tokens.lengths) - np.arange(len(tokens.values))
                tokens.values, tokens.lengths = (
                    tokens.values[ages <= column.length],
                    tokens.lengths.clip(0, column.length),
                )

        tokens = super().read(chunk, column, tasks)
        tasks.afterwards(keep_latest)
        return tokens


SEQUENCE = Sequence("sequence")
