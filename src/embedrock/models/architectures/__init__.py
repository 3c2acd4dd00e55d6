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


ARCHITECTURES = {
    "lr": Architecture(logits=lr.logits, vectors=False, weights=True),
    "fm": Architecture(logits=fm.logits, vectors=True, weights=True),
    "deepfm": Architecture(logits=deepfm.logits, vectors=True, weights=True),
    "dlrm": Architecture(logits=dlrm.logits, vectors=True, weights=False),
    "dcnv2": Architecture(logits=dcnv2.logits, vectors=True, weights=False),
}
