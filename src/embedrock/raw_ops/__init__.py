"""Every op under TensorFlow's name and argument names, with its strict rules: no promotion and no broadcasting."""

# ruff: noqa: F403
from embedrock.raw_ops import (
    execute,
    risc_arrays,
    risc_control,
    risc_elementwise,
    risc_linalg,
    segment,
    tpu_embedding,
    tpu_embedding_parameters,
    tpu_embedding_stacks,
    tpu_embedding_step,
)
from embedrock.raw_ops.execute import *
from embedrock.raw_ops.risc_arrays import *
from embedrock.raw_ops.risc_control import *
from embedrock.raw_ops.risc_elementwise import *
from embedrock.raw_ops.risc_linalg import *
from embedrock.raw_ops.segment import *
from embedrock.raw_ops.tpu_embedding import *
from embedrock.raw_ops.tpu_embedding_parameters import *
from embedrock.raw_ops.tpu_embedding_stacks import *
from embedrock.raw_ops.tpu_embedding_step import *

__all__: list[str] = []
__all__ += execute.__all__
__all__ += risc_arrays.__all__
__all__ += risc_control.__all__
__all__ += risc_elementwise.__all__
__all__ += risc_linalg.__all__
__all__ += segment.__all__
__all__ += tpu_embedding.__all__
__all__ += tpu_embedding_parameters.__all__
__all__ += tpu_embedding_stacks.__all__
__all__ += tpu_embedding_step.__all__
