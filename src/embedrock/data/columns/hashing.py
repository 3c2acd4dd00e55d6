"""Fixed 64-bit hashes of text and of row numbers. Saved vocabularies hold these hashes, so they never change."""

import numpy as np
import pyarrow as pa

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def _mix(x: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def hash_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """Hash each row number to a uint64, for random choices that do not depend on how a file was cut into chunks."""
    return _mix(rows.astype(np.uint64) * _GOLDEN + _mix(np.array([seed % 2**64], np.uint64) + _GOLDEN))


def hash_text(texts: pa.StringArray) -> np.ndarray:
    """Hash each string to a uint64: `mix(length + sum(mix(mix(word) + golden * place)))` over its 8-byte words."""
    if len(texts) == 0:
        return np.empty(0, np.uint64)
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
    padded = (data_buffer.to_pybytes() if data_buffer else b"") + bytes(8)
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))

    lengths = np.diff(offsets)
    counts = np.maximum((lengths + 7) // 8, 1)
    firsts = np.cumsum(counts) - counts
    owners = np.repeat(np.arange(len(texts)), counts)
    places = np.arange(len(owners)) - firsts[owners]
    words = word_at[offsets[owners] + 8 * places] & _LOW_BYTES[np.minimum(lengths[owners] - 8 * places, 8)]
    terms = _mix(_mix(words) + _GOLDEN * (places + 1).astype(np.uint64))
    return _mix(np.add.reduceat(terms, firsts) + lengths.astype(np.uint64))
