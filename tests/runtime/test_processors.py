"""The error bounds of the float32 functions, and the kernels of programs, on each kind of processor."""

import functools

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import embedrock as er
from embedrock import risc
from embedrock.backends.cpu.llvm import jit
from embedrock.backends.cpu.llvm.target import Target

HOST = jit.host()
OLDER = {"x86-64": "", "haswell": "+avx,+avx2,+fma,+f16c"}
TINY = float(np.finfo(np.float32).smallest_normal)
EDGES = np.array(
    [0, 1e-45, TINY, 1e-20, 0.5, 1, 2, 2.5, 3, 88.7, 88.8, 104, 2**24 - 1, 3e38, np.inf, np.nan], np.float32
)
EDGES = np.concatenate([EDGES, -EDGES])


@pytest.fixture(scope="module", params=["host", *OLDER])
def processor(request):
    """Generates and runs code as if on that processor."""
    target = HOST if request.param == "host" else Target(HOST.triple, request.param, OLDER[request.param])
    if target != HOST and not (HOST.is_x86 and HOST.has("avx2")):
        pytest.skip("this machine cannot run that code")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: target)
        patch.setattr(jit, "_load", functools.cache(jit._load.__wrapped__))
        yield


def assert_within(ulps, got, exact):
    """`exact` is float64. Results below the normal range may be flushed to zero."""
    rounded = exact.astype(np.float32)
    error = abs(got - exact) / np.spacing(abs(rounded))
    right = (got == rounded) | np.isnan(got) & np.isnan(exact) | (abs(exact) < TINY) & (abs(got) < TINY)
    assert np.where(right, 0, error).max() <= ulps


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize(
    ("name", "exact", "ulps"),
    [
        ("exp", np.exp, 1.5),
        ("expm1", np.expm1, 2.5),
        ("log", np.log, 1),
        ("log1p", np.log1p, 2),
        ("tanh", np.tanh, 3),
        ("sigmoid", scipy.special.expit, 3),
        ("softplus", lambda x: np.logaddexp(x, 0), 3),
    ],
)
def test_float32_functions_keep_their_bounds(name, exact, ulps):
    every_scale = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    x = np.concatenate([EDGES, every_scale, np.linspace(-3, 3, 300_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        assert_within(ulps, er.compile(getattr(risc, name), x)(x), exact(x.astype(np.float64)))


@pytest.mark.usefixtures("processor")
def test_float32_power_keeps_its_bound_and_the_special_cases_of_c():
    random = np.random.default_rng(0)
    x = np.exp(random.normal(size=300_000) * 10.0 ** random.integers(-6, 2, 300_000)).astype(np.float32)
    with np.errstate(all="ignore"):
        y = random.uniform(-90, 90, x.size).astype(np.float32) / np.log(x)  # results of every size
        x, y = np.concatenate([x, np.repeat(EDGES, EDGES.size)]), np.concatenate([y, np.tile(EDGES, EDGES.size)])
        assert_within(0.51, er.compile(risc.power, x, y)(x, y), x.astype(np.float64) ** y.astype(np.float64))


def every_kind_of_kernel(x):
    halves = [x.T.astype(dtype) * 3 for dtype in (np.float16, ml_dtypes.bfloat16)]
    strided = [risc.stack([half[::2, 1], half[::2, 0]], -1) for half in halves]
    wide = x.astype(np.float64)
    return x @ x.T, x.T @ x, wide @ wide.T, *strided, x[:, [5, 1]], x.sum(0), x.max(1), x.astype(np.int8) % 3, x.T > 0


WHOLE = np.random.default_rng(0).integers(-9, 9, (43, 531)).astype(np.float32)


@pytest.mark.usefixtures("processor")
def test_every_kind_of_kernel_runs():
    np.testing.assert_equal(
        [result.astype(float) for result in er.compile(every_kind_of_kernel, WHOLE)(WHOLE)],
        [result.astype(float) for result in every_kind_of_kernel(WHOLE)],
    )


def test_every_kind_of_kernel_compiles_for_arm(monkeypatch):
    used, load = [], jit._load
    monkeypatch.setattr(
        jit, "_load", lambda source, brief, **statics: used.append((source, statics)) or load(source, brief, **statics)
    )
    er.compile(lambda x: (every_kind_of_kernel(x), risc.softplus(x) ** risc.tanh(x)), WHOLE)
    assert len(used) > 10
    for source, statics in used[:]:
        code, _ = source.compile(Target("aarch64-unknown-linux-gnu", "generic"), **statics)
        assert int.from_bytes(code[18:20], "little") == 183  # the ELF header's number for AArch64
