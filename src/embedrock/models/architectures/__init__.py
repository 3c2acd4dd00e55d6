"""Lists the architectures. Each has a file with a function from the tables' activations to a logit for each example."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from embedrock.models.architectures import dcnv2, deepfm, dlrm, finalmlp, fm, lr
from embedrock.models.layers import ModelInputs, Network, Tensor

_VECTORS, _WEIGHTS, _MLP = {"dim", "l2"}, {"linear_rate"}, {"layers", "dropout", "batch_norm", "label_counts"}


@dataclass(frozen=True)
class Architecture:
    outputs: Callable[[Network, ModelInputs], Tensor]
    options: Set[str]
    """The settings that it reads, among those that not every architecture does."""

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
}
