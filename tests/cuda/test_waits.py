"""On device tensors, a call waits for the device once at most."""

import numpy as np
import pytest
import torch
from device_tensors import move, on_device, to_device, to_host
from engines import engine_of, ones, ragged
from torch_modules import Model, jagged, tables_of
from waits import waiting

import embedrock as er
from embedrock import risc
from embedrock.training.learner import Learner


@pytest.mark.parametrize(
    "read",
    [
        *(bool, int, np.asarray, torch.nonzero, torch.unique, torch.repeat_interleave, torch.Tensor.tolist),
        *(lambda x: x.item(), lambda x: x.cpu(), lambda x: x[x > 0], lambda x: x[[0]], lambda x: x.new_tensor([1])),
    ],
)
def test_the_count_sees_hidden_waits(read):
    x = torch.tensor([1])
    with waiting(1):
        read(x)


def test_a_lookup_and_an_update():
    engine = engine_of(combiner="mean", features="xy", device="cuda", invalid_ids="drop")
    batch = on_device({"x": ragged([1] * 128, [-1], weights=[2] * 129), "y": np.int32([7, 0])})
    with waiting(1):
        gradient = engine.lookup(batch).array
    with waiting(1):
        assert engine.apply_gradients(batch, gradient)
    with waiting(1):
        assert engine.apply_gradients(batch, gradient, skip_nonfinite=True)
    gradient[1, 3] = torch.nan
    with waiting(1):
        assert not engine.apply_gradients(batch, {"x": gradient[:, :4], "y": gradient[:, 4:]}, skip_nonfinite=True)


@pytest.mark.parametrize(
    ("form", "sizes"), [("", ()), ("WithNumSegments", (3,)), ("Grad", (4,)), ("GradV2", (2**40,))], ids=str
)
@pytest.mark.parametrize("width", [2, 0])
def test_a_segment_op(form, sizes, width):
    arrays = np.arange(4 * width, dtype=np.float32).reshape(4, width), np.int32([3, 0, 3]), np.int64([0, 0, 2])
    op, tensors = getattr(er.raw_ops, f"SparseSegmentMean{form}"), on_device(arrays)
    with waiting(1):
        result = op(*tensors, *sizes)
    np.testing.assert_equal(to_host(result), op(*arrays, *sizes))


def full_of_checks(table, indices, segment_ids, number):
    def loss(table):
        return er.sparse_segment_sum(risc.take(table, indices, 0), indices, segment_ids, 2).sum()

    value, gradient = er.value_and_grad(loss)(table)
    return table - gradient, value, segment_ids.astype(np.int8) + number


def test_a_program_reads_all_its_checks_together_before_it_writes():
    arrays = ones(3, 2), np.int64([0, 1, 1]), np.int64([0, 0, 1]), 5
    program, (table, *others) = er.compile(full_of_checks, *arrays, device="cuda"), on_device(arrays)
    for place, bad in [(0, np.int64([0, 3, 1])), (1, np.int64([1, 0, 1])), (1, np.int64([0, 0, 2])), (2, 128)]:
        with pytest.raises(er.InvalidArgumentError) as expected:
            er.compile(full_of_checks, *arrays)(*arrays[: place + 1], bad, *arrays[place + 2 :])
        with pytest.raises(er.InvalidArgumentError) as caught:
            er.execute_and_update_variables(program.key, [table, *others[:place], bad, *others[place + 1 :]], [0], [0])
        assert str(caught.value) == str(expected.value)
    with waiting(1):
        er.execute_and_update_variables(program.key, [table, *others], [0], [0])
    assert to_host(table)[:, 0].tolist() == [0, -1, 1]


def test_a_program_with_nothing_to_check_does_not_wait():
    x = to_device(np.float32([1, 2]))
    program = er.compile(lambda x, rate: risc.take(x, np.array([1, 0]), 0) * rate, x, 0.5, device="cuda")
    with waiting(0):
        result = program(x, 0.5)
    assert to_host(result).tolist() == [1, 0.5]


def test_a_branch_and_each_test_of_a_loop_wait_once():
    def follow(links, start):
        last = risc.while_loop(lambda i: risc.take(links, i, 0) != i, lambda i: risc.take(links, i, 0), start)
        return risc.cond(last > 0, lambda: last, lambda: -last)

    links, start, broken = on_device((np.int64([1, 2, 2]), np.array(0), np.int64([1, 3, 2])))
    program = er.compile(follow, links, start, device="cuda")
    with waiting(3 + 1):
        result = program(links, start)
    assert to_host(result) == 2
    with pytest.raises(er.InvalidArgumentError, match=r"3 is not in \[0, 3\)"):
        program(broken, start)


@pytest.mark.parametrize("foreach", [None, True])
def test_a_step_of_the_torch_module_waits_in_its_forward_alone(foreach):
    model = move(Model(), "cuda")
    sparse, batch = model.tables.optimizer(), on_device({"t": ragged([1, 2], [1]), "u": np.array([0, 3])})
    found_inf, inverse_scale = on_device((np.array(0, np.float32), np.array(0.5, np.float32)))
    with waiting(1):
        loss = model(batch)
    with waiting(0):
        loss.backward()
        torch._amp_foreach_non_finite_check_and_unscale_([model.tables.handle.grad], found_inf, inverse_scale)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
        sparse.step()
    assert model.state_dict()["tables.t.step_count"] == 1


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_learned_weights_and_an_unused_feature_add_no_wait(packed, learned):
    tables = move(tables_of(combiner="mean", names="tu", invalid_ids="drop"), "cuda")
    sparse, weights = tables.optimizer(), to_device(ones(4)).requires_grad_(learned)
    ids, offsets = on_device((np.array([1, 3, -1, 0]), np.array([0, 3, 4])))
    apart = {"t": er.Ragged(ids[:3], offsets[:2], weights[:3]), "u": ids[3:]}
    with waiting(1):
        loss = tables(er.Batch(["t", "u"], ids, offsets, weights) if packed else apart)["t"].sum()
    with waiting(0):
        loss.backward()
        sparse.step()
    assert not learned or weights.grad.tolist() == [-2, 2, 0, 0]
    assert tables.retrieve("t")["parameters"][:4, 0].tolist() == [1, 1.5, 3, 3.5]
    assert tables.dropped_ids == {"t": 1, "u": 0}


@pytest.mark.parametrize(("known", "times"), [([0, 1, 3], 1), (None, 2)])
def test_another_modules_keys_are_cut_out_where_the_jagged_tensor_says(known, times):
    tables = move(tables_of(), "cuda")
    batch = jagged(on_device(ragged([99], [1, 3])), keys=["other", "t"], offset_per_key_or_none=known)
    with waiting(times):
        found = tables(batch)
    assert found.array.tolist() == [[6] * 4]


def test_a_step_of_the_trainer_reads_two_verdicts_and_the_loss(tmp_path, monkeypatch):
    steps = []

    def step(learner, *arguments, real=Learner.step):
        with waiting(3):
            steps.append(real(learner, *arguments))
        return steps[-1]

    monkeypatch.setattr(Learner, "step", step)
    (tmp_path / "rows.csv").write_text("label,kind\n" + "".join(f"{i % 2},k{i % 4}\n" for i in range(30)))
    er.train(tmp_path / "rows.csv", model="dlrm", layers=[4], dropout=0.1, epochs=1, device="cuda")
    assert len(steps) == 2
