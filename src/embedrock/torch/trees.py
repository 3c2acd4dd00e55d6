"""Makes batches and activations nodes of torch's pytrees, so that an exported program can take and return them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from embedrock.embedding.batch import Batch, Ragged
from embedrock.torch.exported import Exported


def _register_batch(kind: type) -> None:
    def with_keys(batch: Any) -> Any:
        arrays = {name: x for name in ("values", "offsets", "weights") if (x := getattr(batch, name)) is not None}
        rest = {"keys": list(batch.keys)} if kind is Batch else {}
        return [(pytree.GetAttrKey(name), x) for name, x in arrays.items()], [list(arrays), rest]

    def flatten(batch: Any) -> Any:
        pairs, context = with_keys(batch)
        return [x for _, x in pairs], context

    def unflatten(arrays: Iterable[Any], context: Any) -> Any:
        return kind(**{"offsets": None} | dict(zip(context[0], arrays, strict=True)) | context[1])

    name = f"embedrock.{kind.__name__}"
    pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)
    torch.serialization.add_safe_globals([kind])  # a saved program holds its example inputs


def register() -> None:
    _register_batch(Ragged)
    _register_batch(Batch)
    pytree.register_pytree_node(
        Exported,
        lambda found: ([found[name] for name in found], list(found)),
        lambda tensors, names: Exported(dict(zip(names, tensors, strict=True))),
        flatten_with_keys_fn=lambda found: ([(pytree.MappingKey(name), found[name]) for name in found], list(found)),
    )
    # A saved program returns a dict in their place, so that it loads without Embedrock.
    pytree.SUPPORTED_SERIALIZED_TYPES[Exported] = pytree.SUPPORTED_SERIALIZED_TYPES[dict]
