"""TensorFlow's `TPUEmbedding`, without a TPU.

embedding = embedrock.tensorflow.TPUEmbedding(feature_config, optimizer)
embedding.enqueue(features)
activations = embedding.dequeue()
embedding.apply_gradients(gradients)
"""

from embedrock.tensorflow.embedding import TPUEmbedding

__all__ = ["TPUEmbedding"]
