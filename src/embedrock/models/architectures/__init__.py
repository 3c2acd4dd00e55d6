"""The models. Each is a function from the tables' activations to one logit for each example."""

from collections.abc import Callable
from dataclasses import dataclass

from embedrock.models.architectures import dcnv2, deepfm, dlrm, fm, lr
from embedrock.models.layers import Activations, Network, Tensor


@dataclass(frozen=True, kw_only=True)
class Architecture:
    logits: Callable[[Network, Activations], Tensor]
    vectors: bool  # whether each value has a vector of `dim` numbers
    weights: bool  # whether each value has a linear weight
    layers: bool = False  # whether it has a perceptron
    crosses: bool = False  # whether it has cross layers

    @property
    def idle_settings(self) -> set[str]:
        """Those that shape a part that this model does not have."""
        parts = [
            (self.vectors, ("dim", "l2")),
            (self.weights, ("linear_rate",)),
            (self.layers, ("layers", "dropout", "batch_norm")),
            (self.crosses, ("cross_layers",)),
        ]
        return {name for present, names in parts if not present for name in names}


ARCHITECTURES = {
    "lr": Architecture(logits=lr.logits, vectors=False, weights=True),
    "fm": Architecture(logits=fm.logits, vectors=True, weights=True),
    "deepfm": Architecture(logits=deepfm.logits, vectors=True, weights=True, layers=True),
    "dlrm": Architecture(logits=dlrm.logits, vectors=True, weights=False, layers=True),
    "dcnv2": Architecture(logits=dcnv2.logits, vectors=True, weights=False, layers=True, crosses=True),
}
