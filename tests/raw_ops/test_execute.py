import numpy as np
import pytest

import embedrock as er
from embedrock.raw_ops import TPUExecute, TPUExecuteAndUpdateVariables


@pytest.fixture
def args():
    return [np.full(3, number, np.float32) for number in (1, 2, 3)]


@pytest.fixture
def key(args):
    key = er.compile(lambda x, y, z: ((x + y).astype(np.int32), y * z, z - x), *args).key
    yield key
    er.release(key)


def test_a_key_is_a_vector_of_two_or_three_strings(args, key):
    for spelling in (key, key[:2], np.array(key), [part.encode() for part in key]):
        results = TPUExecute(args=args, key=spelling, Tresults=["int32", np.float32, np.dtype("float32")])
        np.testing.assert_equal(results, [[3] * 3, [6] * 3, [2] * 3])
    for spelling in (key[0], key[:1], [*key, ""], [key], None, [0, 1]):
        with pytest.raises(er.InvalidArgumentError, match="2 or 3 strings"):
            TPUExecute(args=args, key=spelling, Tresults=[])


def test_both_lists_may_be_empty():
    assert TPUExecute(args=[], key=er.compile(lambda: None).key, Tresults=[]) == []


def test_outputs_that_go_to_variables_are_left_out(args, key):
    results = TPUExecuteAndUpdateVariables(
        args=args,
        key=key,
        Tresults=["int32", "float32"],
        device_var_reads_indices=[2, 0],
        device_var_updates_indices=[1, -1],
    )
    np.testing.assert_equal(results, [[3] * 3, [2] * 3])
    np.testing.assert_equal(args, [[1] * 3, [2] * 3, [6] * 3])


@pytest.mark.parametrize("Tresults", [["int32"], ["float32", "int32"], ["int32", "float32", "float32"], None, ["?!"]])
def test_wrong_result_types_change_no_variable(args, key, Tresults):
    with pytest.raises(er.InvalidArgumentError):
        TPUExecuteAndUpdateVariables(args, key, Tresults, [2], [1])
    np.testing.assert_equal(args, [[1] * 3, [2] * 3, [3] * 3])


def test_executing_cannot_be_traced(args, key):
    with pytest.raises(er.InvalidArgumentError, match="has state"):
        er.compile(lambda: TPUExecute(args, key, ["int32", "float32", "float32"]))
