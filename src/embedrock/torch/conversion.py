"""`convert` and `revert`."""

import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from embedrock import arguments, lazy
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.optimizers.base import DynamicLearningRate
from embedrock.torch import borrowed, copying
from embedrock.torch.borrowed import BorrowedTables, Use
from embedrock.torch.fused import Fused, FusedEmbedding, FusedEmbeddingBag
from embedrock.torch.module import Embedding
from embedrock.torch.optimizer import TableOptimizer

M = TypeVar("M", bound=nn.Module)


def convert(model: nn.Module, *, optimizer: Optimizer) -> torch.optim.Optimizer:
    """Fuse every `nn.Embedding`, `nn.EmbeddingBag` and TorchRec `EmbeddingBagCollection` of a model, in place.

    The modules are called as before, and keep their `weight`. One that cannot be fused is left, with a warning.

    Args:
        model: Any module. If it was converted before, as a copy of one was, its tables keep their slots unless
            `optimizer` differs, and the torch optimizer from then can no longer step.
        optimizer: The optimizer of every table: one of `er.optimizers`, or your own.
    Returns:
        One torch optimizer for all fused modules, with a parameter group for each table. Call its `step` and
        `zero_grad` beside those of the dense optimizer.
    Raises:
        InvalidArgumentError: The model has no such module, or the optimizer does not suit one. Nothing has changed.
    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 1))
        >>> sparse = embedrock.torch.convert(model, optimizer=er.optimizers.Adagrad(learning_rate=0.05))
        >>> model(torch.tensor([[4, 8], [15, 16]])).sum().backward()
        >>> sparse.step()
        >>> sparse.zero_grad()
    """
    arguments.instance("model", model, nn.Module, "a torch module")
    arguments.instance("optimizer", optimizer, Optimizer, "such as er.optimizers.Adagrad()")
    if isinstance(optimizer.learning_rate, DynamicLearningRate):
        raise InvalidArgumentError("convert() needs a number as the learning rate. A torch scheduler can change it.")
    paths = {module: path or type(module).__name__.removeprefix("Fused") for path, module in model.named_modules()}
    if not any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in paths):
        raise InvalidArgumentError("The model has no nn.Embedding, nn.EmbeddingBag or EmbeddingBagCollection.")

    built = [(group, _tables_of(group, paths, optimizer)) for group in _groups(paths)]
    for old in {module.fused_tables for module in paths if isinstance(module, Fused)}:
        old.release()
    for module in paths:
        _unfuse(module)
    for group, tables in built:
        for module, feature in zip(group.modules, tables.uses, strict=False):
            Fused.fuse(module, tables, feature)
        if group.collection is not None:
            group.collection.__class__ = _fused_collection()
    return TableOptimizer({tables: [paths[m] for m in group.first_modules] for group, tables in built}, None)


def revert(model: M) -> M:
    """Copy a converted model, with torch's own modules in place of the fused ones. The optimizer's slots are left out.

    Args:
        model: A model that `convert` has changed. It stays as it is.
    Returns:
        A copy that needs nothing of Embedrock: for TorchScript, or for a machine without it.
    Raises:
        InvalidArgumentError: The model holds an `embedrock.torch.Embedding`, for which torch has no module.
    Example:
        >>> module = torch.nn.Embedding(1000, 8)
        >>> sparse = embedrock.torch.convert(module, optimizer=er.optimizers.SGD())
        >>> embedrock.torch.revert(module)
        Embedding(1000, 8)
    """
    arguments.instance("model", model, nn.Module, "a torch module")
    for path, module in model.named_modules():
        if isinstance(module, Embedding):
            raise InvalidArgumentError(
                f"{path or 'The model'!r} is an embedrock.torch.Embedding, and no module of torch's takes its batches. "
                "torch.export.export gives a program that needs nothing of Embedrock."
            )
    held = {module.fused_tables for module in model.modules() if isinstance(module, Fused)}
    left_out: dict[int, Any] = {id(x): None for tables in held for x in (tables, *tables.optimizers)}
    native = copy.deepcopy(model, left_out)
    for module in native.modules():
        _unfuse(module)
    return native


class _Group(NamedTuple):
    """Modules whose tables are looked up and updated together: those that share a weight, or a collection's bags."""

    modules: list[Any]
    collection: Any = None

    @property
    def first_modules(self) -> list[Any]:
        """The first module that has each weight."""
        return self.modules if self.collection is not None else self.modules[:1]


def _groups(paths: dict[nn.Module, str]) -> Iterator[_Group]:
    """Find the modules that can be fused, and warn of the others."""
    owners: dict[torch.Tensor, list[nn.Module]] = defaultdict(list)
    for module in paths:
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    fusable: dict[nn.Module, None] = {}
    for module, path in paths.items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            tied = (other for other in owners.get(module.weight, ()) if _obstacle(other))
            if why := _obstacle(module) or next((f"shares its weight with {paths[other]!r}" for other in tied), None):
                warnings.warn(f"{path!r} is left as it is, for a torch optimizer to train: it {why}.", stacklevel=4)
            else:
                fusable[module] = None

    for module in filter(_is_collection, paths):
        bags, keys = list(module.embedding_bags.values()), [key for key, _ in _keys_of(module)]  # type: ignore[operator]
        are_its_own = all(bag in fusable and owners[bag.weight] == [bag] for bag in bags)
        placements = {(bag.weight.device, bag.weight.dtype) for bag in bags}
        if are_its_own and len(set(keys)) == len(keys) and len(placements) == 1:
            yield _Group(bags, module)
            fusable = {other: None for other in fusable if other not in bags}
    yield from map(_Group, {module.weight: owners[module.weight] for module in fusable}.values())  # type: ignore[index]


def _obstacle(module: Any) -> str | None:
    if type(module) not in (nn.Embedding, nn.EmbeddingBag, FusedEmbedding, FusedEmbeddingBag):
        return f"is a {type(module).__name__}, which may compute something else than torch's own class"
    if "forward" in vars(module) or (hasattr(module, "handle") and not isinstance(module, Fused)):
        return "has a `forward` or a `handle` of its own"
    if why := borrowed.obstacle(module.weight):
        return f"has a weight that {why}"
    return copying.obstacle(module)


def _tables_of(group: _Group, paths: dict[nn.Module, str], optimizer: Optimizer) -> BorrowedTables:
    names = {module.weight: paths[module] for module in group.first_modules}
    uses = {paths[module]: _use(module, names) for module in group.modules}
    if group.collection is not None:
        uses |= {key: _use(bag, names) for key, bag in _keys_of(group.collection)}
    slots = {
        names[module.weight]: own
        for module in group.modules
        if isinstance(module, Fused) and (own := module.fused_tables.slots_for(module.weight, optimizer))
    }
    return BorrowedTables({name: weight for weight, name in names.items()}, uses, optimizer, slots=slots)


def _use(module: Any, names: dict[nn.Parameter, str]) -> Use:
    return Use(names[module.weight], getattr(module, "mode", "sum"), module.padding_idx)


def _unfuse(module: nn.Module) -> None:
    if isinstance(module, Fused):
        module.unfuse()
    elif _is_collection(module):
        module.__class__ = _fused_collection().__base__


def _is_collection(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("torchrec"), "EmbeddingBagCollection", None)
    return kind is not None and type(module) in (kind, _fused_collection())


def _fused_collection() -> Any:
    return lazy.module("embedrock.torch.torchrec").FusedEmbeddingBagCollection


def _keys_of(collection: Any) -> list[tuple[str, nn.Module]]:
    configs = collection.embedding_bag_configs()
    return [(key, collection.embedding_bags[config.name]) for config in configs for key in config.feature_names]
