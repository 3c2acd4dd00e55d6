import pytest
from conformance import assert_outputs, assert_refused, op_cases, run_op

VALID, INVALID = op_cases("segment.jsonl")


def shape_deciders(op):
    if op.endswith("GradV2"):
        return {"indices", "dense_output_dim0"}
    return {"num_segments", "output_dim0"} if op.endswith(("Grad", "WithNumSegments")) else {"segment_ids"}


@pytest.mark.parametrize("case", VALID)
def test_results_are_tensorflows_directly_and_compiled(case):
    assert_outputs(run_op(case), case)
    assert_outputs(run_op(case, shape_deciders(case["op"])), case)


@pytest.mark.parametrize("case", INVALID)
def test_bad_input_is_refused_by_name(case):
    assert_refused(case)
