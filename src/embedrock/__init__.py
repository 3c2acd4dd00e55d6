"""Embedrock trains large embedding tables on ordinary hardware.

The names in `__all__`, with `embedrock.torch`, are the public interface. Everything else is internal.
"""

from embedrock import optimizers, risc
from embedrock.backends.threads import get_num_threads, set_num_threads
from embedrock.embedding import initializers
from embedrock.embedding.batch import Activations, Batch, Ragged
from embedrock.embedding.config import FeatureConfig, QuantizationConfig, TableConfig
from embedrock.embedding.engine import Embedding
from embedrock.errors import Error, InvalidArgumentError
from embedrock.optimizers.base import DynamicLearningRate
from embedrock.risc.autodiff import grad, value_and_grad
from embedrock.runtime import Program, compile, execute, execute_and_update_variables, release

__all__ = [
    "Activations",
    "Batch",
    "DynamicLearningRate",
    "Embedding",
    "Error",
    "FeatureConfig",
    "InvalidArgumentError",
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
    "release",
    "risc",
    "set_num_threads",
    "value_and_grad",
]
