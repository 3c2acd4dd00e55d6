"""An exported program holds its rows, and needs nothing of ours."""

import io
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn
from torch_models import Shop, Twins
from torch_modules import Model, bags, batch_of, tables_of

import embedrock as er
import embedrock.torch

ANY = {0: torch.export.Dim.DYNAMIC}
LEVELS = er.QuantizationConfig(num_buckets=5, lower=-1, upper=1)


class Everything(nn.Module):
    """Looks the same bags up in every way. Its arguments are plain tensors."""

    def __init__(self):
        super().__init__()
        kinds = {"sum": {"dtype": "bfloat16"}, "mean": {"quantization_config": LEVELS}, "sqrtn": {}}
        tables = [er.TableConfig(name, vocabulary_size=8, dim=3, combiner=name, **kinds[name]) for name in kinds]
        features = {table.name: er.FeatureConfig(table, invalid_ids="drop", padding_id=2) for table in tables}
        for way in ("drop", "zero"):
            features[way] = er.FeatureConfig(tables[2], max_sequence_length=3, invalid_ids=way, padding_id=2)
        self.tables = embedrock.torch.Embedding(features | {"plain": er.FeatureConfig(tables[0])})

    def forward(self, values, offsets, weights):
        pooled = ["sum", "mean", "sqrtn"]
        both = torch.cat([offsets, offsets[1:] + values.shape[0]])
        return (
            self.tables(dict.fromkeys([*pooled, "drop", "zero"], er.Ragged(values, offsets))).array,
            self.tables(dict.fromkeys(pooled, er.Ragged(values, offsets, weights))).array,
            self.tables({"plain": values.abs(), "mean": values}).array,
            self.tables(er.Batch(["zero", "sum"], torch.cat([values, values.flip(0)]), both))["sum"],
            self.tables(er.Batch(["mean", "sum"], torch.cat([values, values.flip(0)]), None, weights.repeat(2))).array,
        )


def arguments_of(*lists):
    x = bags(*lists)
    return x.values, x.offsets, torch.linspace(0.5, 2, len(x.values))


FIRST = arguments_of([1, 2], [3], [4, 5])
OTHERS = [arguments_of([], [-1, 4, 2, 5, 7], [2], [0, 0], [-3], []), arguments_of([], [7, 1], [])]


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_gives_the_modules_activations(strict):
    model = Everything()
    program = torch.export.export(model, FIRST, dynamic_shapes=[ANY] * 3, strict=strict)
    for arguments in (*OTHERS, arguments_of([], [])):
        torch.testing.assert_close(program.module()(*arguments), model(*arguments))
    assert "torch.ops.embedrock" not in program.graph_module.code
    assert sum(x.shape == (8, 3) for x in program.constants.values()) == 3


def in_onnx_runtime(model, arguments, **options):
    program = torch.onnx.export(
        model.eval(), arguments, dynamic_shapes=[ANY] * len(arguments), verbose=False, **options
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [x.name for x in session.get_inputs()]
    return lambda *given: tuple(
        map(torch.from_numpy, session.run(None, dict(zip(names, [x.numpy() for x in given], strict=True))))
    )


def test_onnx_runtime_gives_the_modules_activations():
    model = Everything()
    run = in_onnx_runtime(model, FIRST)
    for arguments in OTHERS:
        torch.testing.assert_close(run(*arguments), model(*arguments))


def test_a_converted_model_exports():
    twins = Twins(Shop())
    twins.step(Shop.batch(0))
    first, other = Shop.batch(0), Shop.batch(1, size=9)
    for strict in (False, True):
        program = torch.export.export(twins.ours, first, dynamic_shapes=[ANY] * 5, strict=strict)
        torch.testing.assert_close(program.module()(*other), twins.theirs(*other))
    torch.testing.assert_close(in_onnx_runtime(twins.ours, first)(*other), (twins.theirs(*other),))
    torch.testing.assert_close(torch.jit.trace(twins.ours, first)(*other), twins.theirs(*other))
    twins.step(Shop.batch(1))


def test_saved_programs_run_without_embedrock(tmp_path):
    model, shop = Model(), Twins(Shop()).ours
    cases = [(model, [batch_of(0)], [batch_of(1)]), (model.tables, [batch_of(0)], [batch_of(1)])]
    for number, (module, first, other) in enumerate([*cases, (shop, Shop.batch(0), Shop.batch(1))]):
        torch.export.save(torch.export.export(module, tuple(first)), tmp_path / f"{number}.pt2")
        found = module(*other)
        torch.save((other, dict(found) if number == 1 else found), tmp_path / f"{number}.pt")
    code = """if True:
        import sys, torch
        sys.modules["embedrock"] = None
        for number in range(3):
            arguments, expected = torch.load(f"{number}.pt")
            torch.testing.assert_close(torch.export.load(f"{number}.pt2").module()(*arguments), expected)
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("packed", [False, True])
def test_a_program_takes_our_batches(packed):
    def batch(x):
        return er.Batch(["t"], x.values, x.offsets) if packed else {"t": x}

    tables, other = tables_of(), batch(bags([], [7, 6, 5]))
    torch.export.save(torch.export.export(tables, (batch(bags([1], [2, 3])),)), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(other)["t"], tables(other)["t"])


def test_a_program_keeps_the_rows_and_keys_that_it_was_made_with():
    table = er.TableConfig("t", vocabulary_size=8, dim=2, optimizer=er.optimizers.SGD(), keys=er.DynamicKeys())
    tables = embedrock.torch.Embedding({"t": er.FeatureConfig(table)})
    sparse, batch, seen = tables.optimizer(), {"t": torch.tensor([-5, 0, 1, 2**40, 2**50, -9])}, []
    for keys in ([2**40, 0], [-5]):
        sparse.step(lambda keys=keys: tables({"t": torch.tensor(keys)}).array.sum().backward())
        seen.append((torch.export.export(tables, (batch,)), tables(batch).array.detach()))
    for program, expected in seen:
        assert torch.equal(program.module()(batch).array, expected)


@pytest.mark.parametrize("id", [-1, 8])
def test_an_exported_program_refuses_an_id_out_of_range(id):
    program = torch.export.export(tables_of(), ({"t": torch.tensor([1, 2])},))
    with pytest.raises(IndexError):
        program.module()({"t": torch.tensor([1, id])})


def test_tracing_refuses():
    model = Model()
    for traced in (model, lambda batch: model(batch)):
        with pytest.raises(er.InvalidArgumentError, match=r"torch\.export"):
            torch.jit.trace(traced, (batch_of(0),))
