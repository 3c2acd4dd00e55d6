"""Lists the architectures. Each has a file with a function from the tables' activations to a logit for each example."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from embedrock.models.architectures import dcnv2, deepfm, din, dlrm, finalmlp, fm, lr, two_tower
from embedrock.models.layers import ModelInputs, Network, Tensor

_VECTORS, _WEIGHTS, _MLP = {"dim", "l2"}, {"linear_rate"}, {"layers", "dropout", "batch_norm", "label_counts"}


@dataclass(frozen=True)
class Architecture:
    outputs: Callable[[Network, ModelInputs], Tensor]
    options: Set[str]
    """The settings that it reads, among those that not every architecture does."""
    is_ordered: bool = False
    """Whether it reads sequences in order, and not as their mean."""
    items: Callable[[Network, ModelInputs], Tensor] | None = None
    """The item's tower, if `outputs` is the query's."""
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def lookups(self, dim: int, labels: int = 1) -> dict[str, int]:
        """Return the groups of tables that it reads, each with its dim. A group has a table for every column."""
        groups = [("vectors", dim, _VECTORS), ("weights", labels, _WEIGHTS)]
        return {group: width for group, width, options in groups if options <= self.options}

    @property
    def idle_settings(self) -> set[str]:
        """The settings that only other architectures read."""
        return {name for other in ARCHITECTURES.values() for name in other.options - self.options}


ARCHITECTURES = {
    "lr": Architecture(lr.logits, _WEIGHTS),
    "fm": Architecture(fm.logits, _VECTORS | _WEIGHTS),
    "deepfm": Architecture(deepfm.logits, _VECTORS | _WEIGHTS | _MLP),
    "dlrm": Architecture(dlrm.logits, _VECTORS | _MLP),
    "dcnv2": Architecture(dcnv2.logits, _VECTORS | _MLP | {"cross_layers"}),
    "finalmlp": Architecture(finalmlp.logits, _VECTORS | _MLP),
    "din": Architecture(din.logits, _VECTORS | _WEIGHTS | _MLP, is_ordered=True),
    "two-tower": Architecture(
        two_tower.query,
        _VECTORS | _MLP - {"label_counts"},
        is_ordered=True,
        items=two_tower.item,
        defaults={"dim": 64, "layers": (128,), "dropout": 0.3},
    ),
}
