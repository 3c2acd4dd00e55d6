import pytest
from conformance import assert_outputs, assert_refused, op_cases, run_op

VALID, INVALID = op_cases("risc.jsonl")
DECIDE_SHAPES = {"axis", "begin", "paddings", "perm", "shape", "size"}

pytestmark = pytest.mark.parametrize("constants", [None, DECIDE_SHAPES], ids=["directly", "compiled"])


@pytest.mark.parametrize("case", VALID)
def test_results_are_tensorflows(case, constants):
    assert_outputs(run_op(case, constants), case)


@pytest.mark.parametrize("case", INVALID)
def test_bad_input_is_refused(case, constants):
    assert_refused(case, constants)
