"""Kernels compile for processors other than this one, and need nothing there but the C library."""

import ctypes
import ctypes.util
import functools
import struct

import numpy as np
import pytest
from engines import BUILT_IN, counting_rows, dim_for, engine_of, ones, ragged

import embedrock as er
from embedrock import dtypes
from embedrock.backends.cpu.llvm import Array, Columns, jit, kernel
from embedrock.backends.cpu.llvm.target import Target
from embedrock.data.sources.lines import LineBlock

TARGETS = {
    "baseline x86-64": Target("x86_64-unknown-linux-gnu", "x86-64"),
    "AVX2": Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"),
    "AVX-512": Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f"),
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}


def use_every_kind_of_kernel():
    er.set_num_threads(3)
    for kind in BUILT_IN:
        dim = dim_for(kind, 3)
        engine_of(counting_rows(dim=dim), optimizer=kind()).apply_gradients({"x": [1]}, ones(1, dim))
    sweep = er.optimizers.Adam(lazy_adam=False, bias_correction=True)
    for engine, bags in (
        (engine_of(counting_rows(dim=140), combiner="sqrtn", optimizer=sweep), ragged([1], weights=[2])),
        (engine_of(max_sequence_length=2), ragged([1])),
    ):
        engine.apply_gradients({"x": bags}, engine.lookup({"x": bags}), skip_nonfinite=True)
    engine_of().lookup(er.Batch(["x"], np.zeros(40_000, np.int32), np.arange(40_001)))
    table = er.TableConfig(
        "t", vocabulary_size=4, dim=3, optimizer=er.optimizers.SGD(), keys=er.DynamicKeys(), dtype="float16"
    )
    keyed = er.Embedding({"x": er.FeatureConfig(table)})
    keyed.apply_gradients({"x": [1]}, ones(1, 3))
    keyed.load("t", keyed.retrieve("t"))
    rows = {"y": [0.5, 1, 2, 3, 4] * 9, "price": ["1", "2.1", "3"] * 15, "size": [1, 2, 3] * 15, "tags": ["a|b"] * 45}
    er.train(rows, model="lr", epochs=1).predict(rows)
    LineBlock.of(b"text\n", 1)
    for dtype in dtypes.FLOATS:
        er.sparse_segment_mean_grad(er.sparse_segment_mean(np.ones((2, 3), dtype), [1], [0]), [1], [0], 2)
        x = np.ones((9, 9), dtype)
        er.compile(lambda x: er.risc.exp(x.astype("float64").astype(x.dtype) @ x).sum(0).astype("int64"), x)(x)


@functools.cache
def kernels_in_use():
    found, load = set(), jit._load

    def record(source, is_brief, /, **statics):
        found.add((source, tuple(statics.items())))
        return load(source, is_brief, **statics)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_load", record)
        load.cache_clear()  # or the kernels that others call would not be asked for
        use_every_kind_of_kernel()
    return found


def undefined_symbols(elf):
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<IIQQQQII", elf, table + 64 * i) for i in range(count)]
    ((*_, offset, size, names, _),) = (section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<IBBHQQ", elf[offset : offset + size])
    starts = [sections[names][4] + name for name, _, _, section, _, _ in symbols if name and not section]
    return {elf[start : elf.index(0, start)].decode() for start in starts}


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_call_only_the_c_library(name):
    needed = set()
    for source, statics in kernels_in_use():
        needed |= undefined_symbols(source.compile(TARGETS[name], **dict(statics))[0])
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    assert len(kernels_in_use()) > 50
    assert {symbol for symbol in needed if symbol.startswith("__") or not hasattr(libm, symbol)} == set()


@kernel
def convert(k, source, target, count, *, dtypes):
    k.target = Target("x86_64-unknown-linux-gnu", "x86-64")  # so that integer arithmetic does it, even with F16C here
    with k.loop(0, count, 8) as i:
        Array(k, target, dtypes[1])[Columns(i, 8)] = Array(k, source, dtypes[0])[Columns(i, 8)]


@pytest.mark.parametrize("half", [dtypes.float16, dtypes.bfloat16], ids=str)
@np.errstate(all="ignore")
def test_16_bit_floats_convert_exactly_without_hardware(half):
    every_half = np.arange(2**16, dtype=np.uint16).view(half)
    wide = every_half.astype(np.float32)
    ties = (wide[1:] / 2 + wide[:-1] / 2)[:-7]
    anything = np.random.default_rng(0).integers(2**32, size=2**18, dtype=np.uint32).view(np.float32)
    for values, dtype in ((every_half, dtypes.float32), (ties, half), (anything, half)):
        result = np.empty(len(values), dtype)
        convert(dtypes=(values.dtype, dtype)).call(values.ctypes.data, result.ctypes.data, len(values))
        np.testing.assert_array_equal(result.astype(np.float32), values.astype(dtype).astype(np.float32))
