"""An engine as the plain values that a pickle or a copy holds."""

from typing import Any

from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec, Snapshot
from embedrock.embedding.step.interface import Engine
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE


def write(engine: Engine) -> dict[str, Any]:
    if engine.exchange is not ALONE:
        raise InvalidArgumentError("Sharded tables belong to their processes, and cannot be copied. Use save().")
    state = engine.state
    with state.snapshot() as snapshot:
        return {
            "arguments": (state.spec.features, state.spec.seed, state.device),
            "tables": {table.name: state.copy(table) for table in snapshot.tables},
            "counts": [table.step_count for table in snapshot.tables],
            "latest_rates": snapshot.latest_rates,
            "dropped": snapshot.dropped_ids,
            "tpu_config": state.spec.tpu_config,
        }


def read(values: dict[str, Any]) -> Engine:
    """Build an engine from what `write` returned, on the device that it was on."""
    features, seed, device = values["arguments"]
    site = Site(device)
    state = site.allocate(EngineSpec(features, seed, values["tpu_config"]))
    stored = zip(values["tables"].items(), values["counts"], strict=True)
    tables = [state.checked(name, arrays)._replace(step_count=count) for (name, arrays), count in stored]
    state.load(Snapshot(tables, values["latest_rates"], values["dropped"]))
    return site.engine(state)
