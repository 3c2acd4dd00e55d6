"""Embedrock trains large embedding tables on ordinary hardware.

The names in `__all__`, with `embedrock.torch`, `embedrock.sklearn` and the other bindings, are the public interface.
Everything else is internal.
"""

from typing import TYPE_CHECKING

from embedrock import lazy

if TYPE_CHECKING:
    from embedrock import optimizers, raw_ops, risc
    from embedrock.backends.threads import get_num_threads, set_num_threads
    from embedrock.embedding import initializers
    from embedrock.embedding.batch import Activations, Batch, Ragged
    from embedrock.embedding.config import FeatureConfig, QuantizationConfig, TableConfig
    from embedrock.embedding.engine import Embedding
    from embedrock.embedding.keys import DynamicKeys
    from embedrock.errors import Error, InvalidArgumentError
    from embedrock.models.model import Model
    from embedrock.optimizers.base import DynamicLearningRate
    from embedrock.risc.autodiff import grad, value_and_grad
    from embedrock.runtime import Program, compile, execute, execute_and_update_variables, release
    from embedrock.segment import (
        sparse_segment_mean,
        sparse_segment_mean_grad,
        sparse_segment_sqrt_n,
        sparse_segment_sqrt_n_grad,
        sparse_segment_sum,
        sparse_segment_sum_grad,
    )
    from embedrock.training.api import train
else:  # lazy, so that the command can handle Ctrl-C before NumPy loads. The models come late, since they import PyArrow
    __getattr__, __dir__ = lazy.exports(
        __name__,
        *("errors", "optimizers", "risc", "optimizers.base", "backends.threads", "risc.autodiff"),
        *("embedding.initializers", "embedding.batch", "embedding.keys", "embedding.config", "embedding.engine"),
        *("runtime", "segment", "models.model", "training.api", "raw_ops"),
    )

__all__ = [
    "Activations",
    "Batch",
    "DynamicKeys",
    "DynamicLearningRate",
    "Embedding",
    "Error",
    "FeatureConfig",
    "InvalidArgumentError",
    "Model",
    "Program",
    "QuantizationConfig",
    "Ragged",
    "TableConfig",
    "compile",
    "execute",
    "execute_and_update_variables",
    "get_num_threads",
    "grad",
    "initializers",
    "optimizers",
    "raw_ops",
    "release",
    "risc",
    "set_num_threads",
    "sparse_segment_mean",
    "sparse_segment_mean_grad",
    "sparse_segment_sqrt_n",
    "sparse_segment_sqrt_n_grad",
    "sparse_segment_sum",
    "sparse_segment_sum_grad",
    "train",
    "value_and_grad",
]
