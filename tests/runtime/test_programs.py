"""Compiling, keys and variables, on every device."""

import functools
import gc
import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedrock as er
from embedrock import risc


@pytest.fixture
def compile(device):
    return functools.partial(er.compile, device=device)


def arange(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_program_keeps_the_nesting_and_takes_any_shapes(compile):
    program = compile(lambda d, y: {"sum": [d["a"] + d["b"]], "y": (y, None)}, {"a": arange(2), "b": arange(2)}, 1)
    got = program({"b": arange(3, 2), "a": np.float64(1)}, np.int8(4))
    np.testing.assert_equal(got, {"sum": [arange(3, 2) + 1], "y": (4, None)})


def test_a_python_number_is_an_argument_that_widens_nothing(compile):
    def decayed(x, rate, count):
        return x * (1 - rate) ** count + count

    program = compile(decayed, arange(3), 0.5, 1)
    for rate in (0.75, np.float64(0.75)):
        np.testing.assert_array_equal(program(arange(3), rate, 2), decayed(arange(3), rate, 2), strict=True)
    np.testing.assert_equal(er.execute(program.key, [arange(3), 0.0, 5]), [arange(3) + 5])


def test_a_python_integer_that_does_not_fit_is_refused_and_not_wrapped(compile):
    ids = np.int32([5, 70])
    program = compile(lambda ids, size: ids % size, ids, 64)
    for size in (2**32 + 64, -(2**31) - 1):
        with pytest.raises(er.InvalidArgumentError, match=f"{size} does not fit in int32"):
            er.execute_and_update_variables(program.key, [ids, size], [0], [0])
    np.testing.assert_array_equal(program(ids, 60), np.int32([5, 10]), strict=True)


def test_a_program_inside_another_is_part_of_it(compile):
    inner = compile(lambda x: (x * x).sum(), arange(2))
    np.testing.assert_array_equal(compile(er.grad(inner), arange(3))(arange(3)), 2 * arange(3))


def test_results_share_memory_with_nothing(compile):
    x, constant = arange(2, 3), arange(4)
    program = compile(lambda x: (x, x, x.T, x[0], constant, (y := x + 1), y, (z := risc.sort(x)), z, z[::-1]), x)
    constant += 1
    first, second = program(x), program(x)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, constant, *first, *second], 2))
    for array in first:
        array[...] = -1
    np.testing.assert_equal(program(x), second)
    np.testing.assert_array_equal(second[4], arange(4))


def test_a_key_outlives_its_program_until_it_is_released(compile):
    key = compile(risc.negative, arange(2)).key
    gc.collect()
    np.testing.assert_equal(er.execute(key, [arange(2)]), [[0, -1]])
    er.release(key)
    for use in (lambda: er.execute(key, [arange(2)]), lambda: er.release(key)):
        with pytest.raises(er.InvalidArgumentError, match="No program has the key"):
            use()


def test_the_program_sees_only_old_values(compile):
    a, b, square = arange(40_000), -arange(40_000), arange(200, 200)
    key = compile(lambda a, b, s: (b, a[::-1] + 1, s.T, a + b, s), a, b, square).key
    total, old = er.execute_and_update_variables(key, [a, b, square], [0, 1, 2], [0, 1, 2])
    np.testing.assert_equal([a, b, square], [-arange(40_000), arange(40_000)[::-1] + 1, arange(200, 200).T])
    np.testing.assert_equal([total, old], [np.zeros(40_000), arange(200, 200)])


def test_a_variable_may_be_strided_or_also_another_argument(compile):
    key = compile(lambda v, x: (v + 1, x[::-1] * 2), arange(50), arange(50)).key
    for variable in (arange(50), arange(100)[::2]):
        for other in (variable, variable[::-1]):
            want = [variable + 1, other[::-1] * 2]
            (result,) = er.execute_and_update_variables(key, [variable, other], [0], [0])
            np.testing.assert_equal([variable, result], want)


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    ("change", "reads", "updates", "message"),
    [
        (lambda v, w, i: [v, w], [0], [0], "3 args, not 2"),
        (lambda v, w, i: v, [0], [0], "must be a list"),
        (lambda v, w, i: [v, w[:2], i], [0], [0], r"args\[1\] is float32\[2\].*float32\[3\]"),
        (lambda v, w, i: [v, w.astype(float), i], [0], [0], r"args\[1\] is float64"),
        (lambda v, w, i: [v, read_only(w), i], [0, 1], [0, 1], r"args\[1\].*writable"),
        (lambda v, w, i: [v, w, i[()]], [0, 2], [0, 3], r"args\[2\].*writable"),
        (lambda v, w, i: [v, v[::-1], i], [0, 1], [0, 1], "overlap"),
        (lambda v, w, i: [v, w, i + 3], [0, 1], [0, 1], r"indices = 3 is not in \[0, 3\)"),
        (None, [0, 1], [0], "2 reads_indices but 1"),
        (None, [0, 0], [0, -1], r"reads_indices\[1\] = 0 is a repeat"),
        (None, [0, 1], [0, 0], r"updates_indices\[1\] = 0 is a repeat"),
        (None, [0, 3], [0, 1], r"reads_indices\[1\] = 3"),
        (None, [-1], [-1], r"reads_indices\[0\] = -1"),
        (None, [0, 1], [0, 4], r"updates_indices\[1\] = 4"),
        (None, [0, 1], [0, 2], r"Output 2 is float32\[\]"),
        (None, [0.0], [0], "integer"),
        (None, 0, 0, "list of integers"),
    ],
)
def test_an_error_changes_no_variable(compile, change, reads, updates, message):
    args = [arange(3), arange(3), np.array(0)]
    key = compile(lambda v, w, i: (v + 1, w + 1, (v * 2)[i], i + 1), *args).key
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.execute_and_update_variables(key, change(*args) if change else args, reads, updates)
    np.testing.assert_equal(args, [arange(3), arange(3), 0])


def test_threads_lose_no_update_and_share_no_scratch(compile):
    counter = np.zeros((2000, 20), np.float32)
    eye = np.eye(20, dtype=np.float32)
    program = compile(lambda x: (x + 2) @ eye - 1, counter)

    def work(number):
        er.execute_and_update_variables(program.key, [counter], [0], [0])
        return (program(np.full_like(counter, number)) == number + 1).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))
    assert (counter == 200).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_key_works_in_a_forked_child(compile):
    x = np.ones((300, 300))
    key = compile(lambda x: (x @ x).sum(), x).key
    assert er.execute(key, [x]) == [300**3]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(er.execute, (key, [x])).get(60) == [300**3]


def test_ten_thousand_ops_need_no_recursion(compile):
    def long_chain(x):
        for _ in range(5000):
            x = -x + 1
        return x.sum()

    assert compile(er.value_and_grad(long_chain), arange(3))(arange(3))[0] == 3


def test_a_value_cannot_leave_its_trace(compile):
    leaked = []
    program = compile(lambda x: leaked.append(x) or x, arange(2))
    with pytest.raises(er.InvalidArgumentError, match="outside the function"):
        compile(lambda y: y + leaked[0], arange(2))
    with pytest.raises(er.InvalidArgumentError, match="outside the function"):
        program(leaked[0])


def test_an_unknown_device_is_refused():
    with pytest.raises(er.InvalidArgumentError, match="device"):
        er.compile(risc.negative, arange(2), device="tpu")
