"""A device's tensors through the public interface: they stay there, and bad ones get the CPU's errors."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from device_tensors import on_device, to_device, to_host
from engines import counting_rows, engine_of, ones, ragged, state_of

import embedrock as er
from embedrock.backends import get_backend

ADAGRAD = er.optimizers.Adagrad(learning_rate=0.5)


def test_tensors_give_tensors_and_arrays_give_arrays():
    gpu, cpu = (engine_of(optimizer=ADAGRAD, combiner="mean", features="xy", device=name) for name in ("cuda", "cpu"))
    batch = {"x": ragged([1, 2], [], [2], weights=[1, 3, 2]), "y": np.int32([7, 0, 1])}
    gradient = np.arange(48, dtype=np.float32).reshape(3, 16)
    expected = cpu.lookup(batch)

    np.testing.assert_array_equal(gpu.lookup(batch).array, expected.array, strict=True)
    np.testing.assert_array_equal(to_host(gpu.lookup(on_device(batch))["y"]), expected["y"])
    for view in (np.s_[:, 1:9], np.s_[:, ::2]):
        assert gpu.apply_gradients(on_device(batch), to_device(gradient)[view], skip_nonfinite=True)
        cpu.apply_gradients(batch, gradient[view])
    gradient[2, 9] = np.inf
    assert not gpu.apply_gradients(on_device(batch), to_device(gradient)[:, 2:10], skip_nonfinite=True)
    assert gpu.apply_gradients(on_device(batch), to_device(gradient)[:, 1:9], skip_nonfinite=True)
    cpu.apply_gradients(batch, gradient[:, 1:9])
    np.testing.assert_allclose(gpu.retrieve("t")["parameters"], cpu.retrieve("t")["parameters"], rtol=1e-6)


def test_autograd_notices_that_out_was_overwritten():
    engine, out = engine_of(device="cuda"), to_device(ones(1, 4))
    loss = (out * to_device(ones(1, 4)).requires_grad_()).sum()
    engine.lookup({"x": to_device([3])}, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert to_host(engine.lookup({"x": to_device([3])}).array).tolist() == [[4] * 4]


def test_a_rule_that_fails_to_compile_leaves_the_other_tables_alone(monkeypatch):
    optimizers = {"a": er.optimizers.SGD(), "b": ADAGRAD}
    tables = [er.TableConfig(name, vocabulary_size=2, dim=1, optimizer=rule) for name, rule in optimizers.items()]
    engine = er.Embedding({table.name: er.FeatureConfig(table) for table in tables}, device="cuda")
    before, gpu, rules = state_of(engine), get_backend("cuda").gpu, []

    def compile(function, real=gpu.compile, **constants):
        if constants.get("RULE") is not None:
            rules.append(constants["RULE"])
        if len(rules) == 2:
            raise RuntimeError("out of registers")
        return real(function, **constants)

    monkeypatch.setattr(gpu, "compile", compile)
    with pytest.raises(RuntimeError, match="out of registers"):
        engine.apply_gradients({"a": [0], "b": [0]}, ones(1, 2))
    np.testing.assert_equal(state_of(engine), before)


def test_out_may_be_some_columns_of_a_tensor_and_is_left_alone_by_a_bad_batch():
    engine, wide = engine_of(device="cuda"), to_device(np.zeros((2, 7), np.float32))
    out = wide[:, 1:5]
    with pytest.raises(er.InvalidArgumentError, match="id 8"):
        engine.lookup({"x": to_device([1, 8])}, out=out)
    assert not wide.any()
    assert engine.lookup({"x": to_device([1, 2])}, out=out).array is out
    assert to_host(wide).tolist() == [[0, 2, 2, 2, 2, 0, 0], [0, 3, 3, 3, 3, 0, 0]]

    with pytest.raises(er.InvalidArgumentError, match="shares memory"):
        engine.lookup({"x": er.Ragged(to_device([1, 2]), to_device([0, 1, 2]), wide[0, 1:3])}, out=out)
    for bad in (wide[:1, :4].expand(2, 4), out.clone().requires_grad_()):
        with torch.no_grad(), pytest.raises(er.InvalidArgumentError, match="must be writable"):
            engine.lookup({"x": to_device([1, 2])}, out=bad)


IDS = np.array([1, 2, 3])
BAD_BATCHES = [
    *(
        {"x": er.Ragged(IDS, np.array(o, int))}
        for o in ([0, 1, 2], [1, 2, 3], [0, 2, 4], [0, 2**40, 3], [0, -9, 3], [])
    ),
    *({"x": np.array([0, 1]), "y": np.array([1, id])} for id in (8, -1, 2**32 + 1)),
    er.Batch(["x", "y"], IDS, np.array([0, 1, 5, 2, 3])),
    er.Batch(["x"], IDS, np.array([0, 1, 2])),
    {"x": np.float32([1, 2])},
    {"x": np.array([[1], [2]])},
    {"x": er.Ragged(IDS, np.array([0, 1, 3]), np.ones(3))},
]


@pytest.mark.parametrize("batch", BAD_BATCHES)
def test_a_bad_batch_gets_the_error_that_it_gets_on_the_cpu(batch):
    gpu, cpu = (engine_of(features="xy", device=name) for name in ("cuda", "cpu"))
    gradients = {name: ones(2, 4) for name in (batch if isinstance(batch, dict) else batch.keys)}
    with pytest.raises(er.InvalidArgumentError) as expected:
        cpu.lookup(batch)
    for call in (gpu.lookup, lambda tensors: gpu.apply_gradients(tensors, on_device(gradients))):
        with pytest.raises(er.InvalidArgumentError) as caught:
            call(on_device(batch))
        assert str(caught.value) == str(expected.value)
    np.testing.assert_array_equal(gpu.retrieve("t")["parameters"], counting_rows())


def test_a_checkpoint_goes_from_the_cpu_to_the_gpu_and_back(tmp_path):
    stayed, step = engine_of(optimizer=er.optimizers.Adam(bias_correction=True)), ({"x": IDS}, ones(3, 4))
    stayed.apply_gradients(*step)
    stayed.save(tmp_path / "a")
    gpu = er.Embedding.restore(tmp_path / "a", device="cuda")
    np.testing.assert_equal(state_of(gpu), state_of(stayed))

    for engine in (gpu, stayed):
        engine.apply_gradients(*step)
    gpu.save(tmp_path / "b")
    for name, array in er.Embedding.restore(tmp_path / "b").retrieve("t").items():
        np.testing.assert_allclose(array, stayed.retrieve("t")[name], rtol=1e-6)


def test_what_needs_the_hosts_memory_is_refused_when_the_engine_is_built(tmp_path):
    def features(**options):
        return {"x": er.FeatureConfig(er.TableConfig("t", vocabulary_size=4, dim=2, **options))}

    er.Embedding(features()).export(tmp_path / "export", dtype="int8")
    for build in (
        lambda: er.Embedding(features(keys=er.DynamicKeys()), device="cuda"),
        lambda: er.Embedding(features(), directory=tmp_path / "rows", device="cuda"),
        lambda: er.Embedding.restore(tmp_path / "export", read_only=True, device="cuda"),
    ):
        with pytest.raises(er.InvalidArgumentError, match="does not work on a GPU"):
            build()


def test_a_program_updates_tensors_in_place_unless_an_index_is_bad():
    def swap(a, b, index):
        return b, a + 1, er.risc.take(a, index, 0)

    a, b, index = to_device(np.float32([1, 2])), to_device(np.float32([5, 6])), to_device([1])
    program = er.compile(swap, a, b, index, device="cuda")
    with pytest.raises(er.InvalidArgumentError, match=r"indices\[0\] = 2 is not in \[0, 2\)"):
        er.execute_and_update_variables(program.key, [a, b, index + 1], [0, 1], [0, 1])
    with pytest.raises(er.InvalidArgumentError, match="overlap"):
        er.execute_and_update_variables(program.key, [a, a[:], index], [0, 1], [0, 1])
    (taken,) = er.execute_and_update_variables(program.key, [a, b, index], [0, 1], [0, 1])
    assert [to_host(x).tolist() for x in (a, b, taken)] == [[5, 6], [2, 3], [2]]

    program(a, b, index)[0].zero_()  # results are the caller's
    assert to_host(b).tolist() == [2, 3]
    er.release(program.key)


def test_variables_may_be_columns_of_one_tensor_unless_they_share_one():
    both = to_device(np.float32([[0, 1, 2, 3], [4, 5, 6, 7]]))
    key = er.compile(lambda a, b: (b, a), ones(2, 2), ones(2, 2), device="cuda").key
    with pytest.raises(er.InvalidArgumentError, match="overlap"):
        er.execute_and_update_variables(key, [both[:, :2], both[:, 1:3]], [0, 1], [0, 1])
    er.execute_and_update_variables(key, [both[:, :2], both[:, 2:]], [0, 1], [0, 1])
    assert to_host(both).tolist() == [[2, 3, 0, 1], [6, 7, 4, 5]]


def test_a_lazy_view_is_refused_since_an_update_would_miss_it():
    negated = to_device(np.complex64([1j])).conj().imag
    with pytest.raises(er.InvalidArgumentError, match="resolve_neg"):
        er.execute_and_update_variables(er.compile(lambda x: x + 1, ones(1), device="cuda").key, [negated], [0], [0])


def test_a_constant_that_a_branch_returns_is_the_callers():
    pred = to_device(True)
    program = er.compile(lambda pred: er.risc.cond(pred, lambda: ones(2), lambda: -ones(2)), pred, device="cuda")
    program(pred).zero_()
    assert to_host(program(pred)).tolist() == [1, 1]


@pytest.mark.parametrize("limit", [0, 2**20], ids=["large", "staged"])
@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "uint16", "complex64"])
def test_any_array_is_copied_in(limit, dtype, monkeypatch):
    monkeypatch.setattr("embedrock.backends.cuda.gpu.MAX_STAGED_BYTES", limit)
    whole = (np.arange(12).reshape(3, 4) % 5).astype(dtype)
    for array in (whole[::-1, ::2], whole.T, whole[1, 1, ...], whole[:0], whole[0, 1:0:-1], whole):
        tensor, expected = to_device(array), array.copy()
        array[...] = 1 - (array != 0)
        np.testing.assert_array_equal(to_host(tensor), expected, strict=True)


@pytest.mark.parametrize("limit", ["MAX_RECORDS", "MAX_GRID"])
def test_a_launch_that_cuda_cannot_make_is_refused(limit, monkeypatch):
    engine = engine_of(features="xy", device="cuda")
    monkeypatch.setattr(f"embedrock.backends.cuda.gpu.{limit}", 1)
    with pytest.raises(er.InvalidArgumentError, match="too large for a GPU"):
        engine.apply_gradients({"x": [1], "y": [2]}, ones(1, 8))
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], counting_rows())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: er.sparse_segment_sum(x, [0], [0]),
        lambda x: er.compile(lambda x: 2 * x, ones(1), device="cuda")(x),
        lambda x: engine_of(device="cuda").lookup({"x": er.Ragged([1], [0, 1], x)}),
    ],
)
def test_a_tensor_whose_gradient_would_be_lost_is_refused(call):
    with pytest.raises(er.InvalidArgumentError, match="requires a gradient"):
        call(to_device(ones(1)).requires_grad_())


def test_a_program_reads_a_parameter_under_no_grad():
    with torch.no_grad():
        result = er.compile(lambda x: 2 * x, ones(1), device="cuda")(torch.nn.Parameter(to_device(ones(1))))
    assert to_host(result).tolist() == [2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a real GPU can be waited for")
def test_a_step_waits_for_its_check_alone():
    engine, batch = engine_of(combiner="mean", device="cuda"), on_device({"x": ragged([1] * 300, [2])})
    torch.cuda.set_sync_debug_mode("error")  # it catches waits for a whole stream, and lets those for an event pass
    try:
        assert engine.apply_gradients(batch, engine.lookup(batch).array)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run(code, **environment):
    start = "import sys, embedrock as er\n"
    start += "table = er.TableConfig('t', vocabulary_size=2, dim=2, optimizer=er.optimizers.SGD())\n"
    build = "engine = er.Embedding({'x': er.FeatureConfig(table)}, device='cuda')"
    command = [sys.executable, "-c", start + code.replace("BUILD", build)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_the_back_end_does_not_import_llvmlite():
    code = "BUILD; y = engine.lookup({'x': [1]}).array; engine.apply_gradients({'x': [1]}, y)\n"
    code += "er.compile(lambda y: er.sparse_segment_sum(y, [0], [0]) @ y.T, y, device='cuda')(y)\n"
    result = run(code + "print('triton' in sys.modules, 'llvmlite' in sys.modules)")
    assert result.stdout == "True False\n", result.stderr


@pytest.mark.parametrize(
    ("code", "message"), [("BUILD", "needs a GPU, but torch"), ("sys.modules['torch'] = None; BUILD", "`cuda` extra")]
)
def test_asking_for_what_is_not_there_says_so(code, message):
    last_line = run(code, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="").stderr.splitlines()[-1]
    assert "InvalidArgumentError" in last_line
    assert message in last_line


@pytest.mark.parametrize(("compiler", "remedy"), [("no-such-compiler", "apt install gcc"), ("false", "python3-dev")])
def test_a_machine_that_cannot_build_tritons_driver_is_refused(compiler, remedy):
    errors = run(
        "import torch; torch.cuda.is_available = lambda: True; BUILD", TRITON_INTERPRET="0", CC=compiler
    ).stderr
    assert "InvalidArgumentError" in errors
    assert remedy in errors
