"""Translates torch's own embedding modules to features and tables, for `Embedding.from_modules`."""

from collections.abc import Mapping

from torch import Tensor, nn

from embedrock import arguments
from embedrock.embedding.config import FeatureConfig, TableConfig
from embedrock.embedding.initializers import Constant
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer

_UNSUPPORTED = {
    "max_norm": (None, "an optimizer's clip_weight_min and clip_weight_max come closest"),
    "scale_grad_by_freq": (False, "Adagrad has a similar effect"),
}


def features_of(
    modules: Mapping[str, nn.Embedding | nn.EmbeddingBag], optimizer: Optimizer | None
) -> dict[str, FeatureConfig]:
    """Make a feature for each module. Modules that share their weight share a table, named after the first."""
    arguments.instance("modules", modules, Mapping | nn.ModuleDict, "a dict of feature names to torch's modules")
    tables: dict[Tensor, TableConfig] = {}
    for name, module in modules.items():
        _check(name, module)
    for name, module in modules.items():
        bags = [other for other in modules.values() if isinstance(other, nn.EmbeddingBag)]
        if len(modes := {bag.mode for bag in bags if bag.weight is module.weight}) > 1:
            raise InvalidArgumentError(f"Module {name!r} shares its weight with one of another mode: a table has one.")
        if module.weight not in tables:
            tables[module.weight] = TableConfig(
                name,
                vocabulary_size=module.num_embeddings,
                dim=module.embedding_dim,
                combiner="mean" if "mean" in modes else "sum",
                optimizer=optimizer if module.weight.requires_grad else None,
                initializer=Constant(),
            )
    return {name: FeatureConfig(tables[m.weight], padding_id=m.padding_idx) for name, m in modules.items()}


def obstacle(module: nn.Embedding | nn.EmbeddingBag) -> str | None:
    """Say which of a module's options tables lack, if there is one."""
    for option, (default, advice) in _UNSUPPORTED.items():
        if (value := getattr(module, option)) != default:
            return f"has {option}={value}, which tables here lack ({advice})"
    mode = getattr(module, "mode", "sum")
    return None if mode in ("sum", "mean") else f"has mode={mode!r}, which tables here lack"


def _check(name: str, module: nn.Embedding | nn.EmbeddingBag) -> None:
    arguments.instance(f"Module {name!r}", module, nn.Embedding | nn.EmbeddingBag, "an nn.Embedding or nn.EmbeddingBag")
    if why := obstacle(module):
        raise InvalidArgumentError(f"Module {name!r} {why}.")
    if isinstance(module, nn.Embedding) and module.padding_idx is not None and module.weight[module.padding_idx].any():
        raise InvalidArgumentError(
            f"Module {name!r} returns a row that is not zeros for padding_idx={module.padding_idx}, and a feature's "
            "padding_id gives zeros. Zero that row, or use convert()."
        )
