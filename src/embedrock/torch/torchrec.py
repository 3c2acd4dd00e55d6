"""The class that `convert` gives TorchRec's EmbeddingBagCollection. Only a model that has one imports this."""

from typing import Any

from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor

from embedrock.torch.batches import KeyedJagged
from embedrock.torch.lookups import look_up


class FusedEmbeddingBagCollection(EmbeddingBagCollection):  # type: ignore[misc]
    """Looks up all keys at once. Its bags are fused too, so TorchRec's own forward does what this one does not."""

    def forward(self, features: Any) -> Any:
        bags, names = list(self.embedding_bags.values()), self._embedding_names
        if (
            not isinstance(features, KeyedJaggedTensor)
            or any(bag.is_bypassed() for bag in bags)
            or features.variable_stride_per_key()
            or features.inverse_indices_or_none() is not None
            or not set(names) <= set(features.keys())
        ):
            return super().forward(features)
        weights = features.weights() if self.is_weighted() else None
        batch = KeyedJagged(tuple(features.keys()), features.values(), features.offsets(), weights)
        found = look_up(bags[0].fused_tables, bags[0].handle, batch).array
        return KeyedTensor(names, self._lengths_per_embedding, found.float())
