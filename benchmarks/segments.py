"""Segment sums and their gradients beside TensorFlow and torch. It needs the `tensorflow` and `torch` extras."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
import torch
from timing import medians, milliseconds, print_table
from workloads import BATCHES

import embedrock as er

# rows, dim, segments, ids a segment
SHAPES = [(1_000_000, 64, 8192, 32), (1_000_000, 16, 65_536, 4), (100_000, 128, 4096, 64), (300_000, 40, 20_000, 10)]


def ratios(sides: dict[str, Callable[[int], object]], calls: int) -> list[str]:
    """Our time, then how many times as long each peer takes."""
    ours, *peers = (np.asarray(side(0)) for side in sides.values())
    for result in peers:
        np.testing.assert_allclose(result, ours, atol=1e-4)
    our_time, *times = medians(sides, calls, rounds=2).values()
    return [milliseconds(our_time), *(f"**{time / our_time:.1f}**" for time in times)]


def measure(rows: int, dim: int, segments: int, length: int) -> list[str]:
    rng = np.random.default_rng(0)
    data, grad = rng.standard_normal((rows, dim), np.float32), rng.standard_normal((segments, dim), np.float32)
    indices, ids = rng.integers(rows, size=(BATCHES, segments * length)), np.repeat(np.arange(segments), length)
    tf_data, tf_grad, tf_ids, *tf_indices = map(tf.constant, (data, grad, ids, *indices))
    weight, offsets, inputs = torch.from_numpy(data), torch.arange(segments) * length, torch.from_numpy(indices)

    def gradient(op: str, pick: Callable[[object], object], bound: str) -> list[str]:
        ours, theirs = getattr(er.raw_ops, op), getattr(tf.raw_ops, op)
        sides = {
            "ours": lambda i: pick(ours(grad=grad, indices=indices[i], segment_ids=ids, **{bound: rows})),
            "tf": lambda i: pick(theirs(grad=tf_grad, indices=tf_indices[i], segment_ids=tf_ids, **{bound: rows})),
        }
        return ratios(sides, calls=4)

    forward = {
        "ours": lambda i: er.sparse_segment_sum(data, indices[i], ids),
        "tf": lambda i: tf.raw_ops.SparseSegmentSum(data=tf_data, indices=tf_indices[i], segment_ids=tf_ids),
        "torch": lambda i: torch.nn.functional.embedding_bag(inputs[i], weight, offsets, mode="sum"),
    }
    return [
        f"{rows:,} by {dim}; {segments:,} of {length}",
        *ratios(forward, BATCHES),
        *gradient("SparseSegmentSumGrad", lambda result: result, "output_dim0"),
        *gradient("SparseSegmentSumGradV2", lambda result: result[0], "dense_output_dim0"),
    ]


def main() -> None:
    torch.set_num_threads(er.get_num_threads())
    tf.config.threading.set_intra_op_parallelism_threads(er.get_num_threads())
    header = ["data; segments", "sum", "TensorFlow", "torch", "Grad", "TensorFlow", "GradV2", "TensorFlow"]
    print_table(header, [measure(*shape) for shape in SHAPES])


if __name__ == "__main__":
    main()
