"""Builds an engine in a given place."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from embedrock.embedding.sharded.placement import Place, Placement
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.state.storage import Storage
from embedrock.embedding.step.interface import Engine
from embedrock.embedding.step.local import LocalEngine
from embedrock.exchange import ALONE, Exchange, all_or_none


class Site(NamedTuple):
    """Says where an engine's tables live: on which device, in memory or in a file, and in one process or many."""

    device: str = "cpu"
    directory: str | os.PathLike[str] | None = None
    exchange: Exchange = ALONE
    places: Mapping[str, Place] | None = None
    """The user's choice of rank for some tables."""

    def create(self, spec: EngineSpec) -> Engine:
        """Build an engine with freshly initialised tables. All ranks call this."""
        with all_or_none(self.exchange):
            state = self.allocate(spec)
            state.initialize()
        return self.engine(state)

    def allocate(self, spec: EngineSpec) -> EngineState:
        """Allocate this rank's part of the tables, filled with zeros."""
        storage, held = Storage(), None
        if self.directory is not None:
            from embedrock.embedding.state.file_storage import InFile  # which imports the checkpoint package

            storage = InFile(self.directory)
        if self.exchange is not ALONE:
            held = Placement(spec.features, self.exchange.size, self.places).held_by(self.exchange.rank)
        return EngineState(spec, self.device, storage, held)

    def engine(self, state: EngineState) -> Engine:
        """Build the engine for a state that `allocate` made. All ranks call this."""
        if self.exchange is ALONE:
            return LocalEngine(state)
        from embedrock.embedding.sharded.engine import ShardedEngine

        return ShardedEngine(state, self.exchange, Placement(state.spec.features, self.exchange.size, self.places))
