"""Converts a model to and from the plain values that a pickle holds."""

from typing import Any

import numpy as np

from embedrock import retired
from embedrock.embedding.engine import embedding_of, engine_of
from embedrock.models import stored
from embedrock.models.parts import ModelParts

retired.register("models.learner.Learner", "models.output.Output", "models.tables.Tables", "models.dense.Dense")
retired.register("models.dense.Functions", "data.encoder.Encoder", "data.labels.Label", "data.columns.Column")


def write(parts: ModelParts) -> dict[str, Any]:
    section, arrays = stored.describe(parts, slots=False)
    return {
        "section": section,
        "arrays": arrays,
        "tables": embedding_of(parts.engine),
        "values": parts.values and parts.values(),
    }


def read(values: dict[str, Any]) -> ModelParts:
    values = _from_learner(values["_learner"]) if "_learner" in values else values
    rebuilt = stored.rebuild(values["section"], values["arrays"].__getitem__, values["tables"].device, slots=False)
    texts = values["values"].copy if values.get("values") else None
    return ModelParts(*rebuilt, engine_of(values["tables"]), texts)


def _from_learner(learner: Any) -> dict[str, Any]:
    """Convert the objects that release 0.1.0 pickled."""
    encoder = learner.encoder
    section = {"label": vars(encoder.label), "columns": [*map(vars, encoder.columns)], "decimal": encoder.decimal}
    section |= {"settings": vars(learner.settings), "output": vars(learner.output)}
    arrays = {f"columns/{name}": array for name, array in encoder.lookups.items()}
    arrays |= {f"dense/{name}": np.asarray(buffer) for name, buffer in learner.dense.arrays.items()}
    return {"section": section, "arrays": arrays, "tables": learner.engine}
