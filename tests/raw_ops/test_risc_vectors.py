import numpy as np
import pytest
from conformance import cases, tensor

import embedrock as er

CASES = cases("risc.jsonl")
VALID = [case for case in CASES if "outputs" in case.values[0]]
INVALID = [case for case in CASES if "error" in case.values[0]]
DECIDE_SHAPES = {"axis", "begin", "paddings", "perm", "shape", "size"}


def inputs_of(case):
    return {
        name: list(map(tensor, encoded)) if isinstance(encoded, list) else tensor(encoded)
        for name, encoded in case["inputs"].items()
    }


def run_directly(case):
    return getattr(er.raw_ops, case["op"])(**inputs_of(case), **case["attrs"])


def run_compiled(case):
    inputs = inputs_of(case)
    constants = {name: inputs.pop(name) for name in DECIDE_SHAPES & inputs.keys()}
    program = er.compile(lambda traced: getattr(er.raw_ops, case["op"])(**traced, **constants, **case["attrs"]), inputs)
    er.release(program.key)
    return program(inputs)


@pytest.mark.parametrize("run", [run_directly, run_compiled])
@pytest.mark.parametrize("case", VALID)
def test_results_are_tensorflows(case, run):
    got, want = run(case), tensor(*case["outputs"])
    assert isinstance(got, np.ndarray)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), case["rtol"], case["atol"])


@pytest.mark.parametrize("run", [run_directly, run_compiled])
@pytest.mark.parametrize("case", INVALID)
def test_bad_input_is_refused(case, run):
    with pytest.raises(er.InvalidArgumentError) as caught:
        run(case)
    assert all(word in str(caught.value) for word in case.get("mentions", []))
