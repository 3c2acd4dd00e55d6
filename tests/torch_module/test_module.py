"""The module among the rest of torch: its inputs, its state, and what surrounds it."""

import copy
import gc
import io
import multiprocessing
import weakref

import pytest
import torch
from torch_modules import Model, assert_same_state, bags, batch_of, ids, jagged, tables_of, train

import embedrock as er
import embedrock.torch
from embedrock.backends.cpu import pool


def test_all_forms_of_a_batch_agree():
    tables, flat = tables_of(names=("t", "u")), bags([3], [], [1, 2], [7])
    forms = [
        {"u": bags([3], []), "t": bags([1, 2], [7])},
        {"u": jagged(bags([3], [])), "t": er.Ragged(torch.tensor([1, 0, 2, 0, 7]).int()[::2], [0, 2, 3])},
        er.Batch(["u", "t"], flat.values, flat.offsets),
        er.Batch(["u", "t"], flat.values.numpy(), flat.offsets.numpy()),
        jagged(flat, keys=["u", "t"]),
        jagged(bags([3], [], [99], [99, 99], [1, 2], [7]), keys=["u", "another module's", "t"]),
    ]
    for batch in forms:
        assert tables(batch).array.tolist() == [[5] * 4 + [4] * 4, [8] * 4 + [0] * 4]


def test_torchrecs_own_tensors_are_understood():
    torchrec = pytest.importorskip("torchrec")
    batch = torchrec.KeyedJaggedTensor(
        ["u", "t"], torch.tensor([3, 1, 2]), torch.tensor([2.0, 1, 3]), torch.tensor([1, 2])
    )
    for form in (batch, batch.to_dict()):
        assert tables_of(names=("t", "u"))(form).array.tolist() == [[11] * 4 + [8] * 4]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (ids(8), "'t' has id 8"),
        (ids(1.0), "float32"),
        ({"t": torch.zeros(2, 2, dtype=torch.int64)}, "Ragged"),
        ({"t": torch.zeros(2, dtype=torch.int64, device="meta")}, "meta"),
        ({"x": torch.tensor([1])}, "'x'"),
        (torch.tensor([1]), "A batch must be"),
        (jagged(bags([1]), keys=["t"], variable_stride_per_key=True), "differ in batch size"),
    ],
)
def test_a_bad_batch_raises_in_the_forward(batch, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        tables_of()(batch)


def test_a_sequence_keeps_its_shape_and_its_padding_gets_no_gradient():
    tables = tables_of(max_sequence_length=2)
    sparse, found = tables.optimizer(), tables({"t": bags([1, 2, 3], [4])})["t"]
    assert found[:, :, 0].tolist() == [[2, 3], [5, 0]]
    found.sum().backward()
    sparse.step()
    assert tables.retrieve("t")["parameters"][:5, 0].tolist() == [1, 1, 2, 4, 4]


def test_neither_activations_nor_gradients_are_copied():
    tables, gradient = tables_of(names=("t", "u")), torch.ones(8, 8)
    tables.optimizer()
    activations = tables(batch_of(0))
    assert activations["u"].data_ptr() == activations.array[:, 4:].data_ptr()
    torch.autograd.backward([activations.array, activations["u"]], [gradient, gradient[:, 4:]])
    kept = {tensor.data_ptr() for record in tables.handle.grad.records for tensor in record.gradients.values()}
    assert kept == {gradient.data_ptr(), gradient[:, 4:].data_ptr()}


def through_a_file(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_a_state_dict_carries_predictions_and_the_next_step():
    model, other = train(Model(), range(3)), Model(seed=1)
    other.load_state_dict(through_a_file(model.state_dict()))
    assert torch.equal(other(batch_of(9)), model(batch_of(9)))
    assert_same_state(train(other, [3]), train(model, [3]))


def test_a_state_dict_is_a_copy_and_a_bad_one_changes_nothing():
    tables, state = Model().tables, train(Model(seed=1), [0]).tables.state_dict()
    tables.state_dict()["t.parameters"].zero_()
    for key, value in [("u.momenta", torch.zeros(7, 4)), ("u.step_count", torch.tensor(-1))]:
        with pytest.raises(er.InvalidArgumentError, match="table 'u'"):
            tables.load_state_dict(state | {key: value})
    with pytest.raises(er.InvalidArgumentError, match="momenta"):
        tables.load_state_dict({key: value for key, value in state.items() if key != "u.momenta"})
    assert_same_state(tables, Model().tables)


def test_parameters_alone_load_without_strict_and_reset_the_rest():
    tables, rows = train(Model(), [0]).tables, torch.ones(8, 4)
    missing, unexpected = tables.load_state_dict({"t.parameters": rows, "v.parameters": rows}, strict=False)
    assert "t.momenta" in missing
    assert unexpected == ["v.parameters"]
    state = tables.state_dict()
    assert torch.equal(state["t.parameters"], rows)
    assert (state["t.momenta"].any(), state["t.step_count"], state["u.step_count"]) == (False, 0, 1)


def test_tables_with_a_layer_inside_load_their_own_state_dict():
    tables, other = Model().tables, Model(seed=1).tables
    tables.projection, other.projection = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    other.load_state_dict(tables.state_dict())
    assert_same_state(other, tables)
    assert torch.equal(other.projection.weight, tables.projection.weight)
    stray = tables.state_dict() | {"projection.scale": torch.ones(1)}
    assert other.load_state_dict(stray, strict=False).unexpected_keys == ["projection.scale"]


def test_the_optimizers_state_dict_carries_the_rates():
    first, second = Model().tables.optimizer(), Model().tables.optimizer()
    first.param_groups[1]["lr"] = 0.25
    second.load_state_dict(through_a_file(first.state_dict()))
    assert [group["lr"] for group in second.param_groups] == [0.1, 0.25]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: through_a_file(x, weights_only=False)])
def test_a_copy_trains_on_its_own(duplicate):
    model = train(Model(), [0])
    model(batch_of(7)).backward()
    twin, sparse = duplicate((model, model.tables.optimizer()))
    assert_same_state(train(twin, [1], sparse), train(Model(), [0, 1]))
    assert_same_state(model, train(Model(), [0]))


def test_a_checkpoint_goes_between_the_module_and_the_engine(tmp_path):
    tables = train(Model(), [0]).tables
    tables.save(tmp_path)
    assert_same_state(embedrock.torch.Embedding.restore(tmp_path), tables)
    assert (er.Embedding.restore(tmp_path).retrieve("u")["momenta"] == tables.retrieve("u")["momenta"].numpy()).all()


def test_the_tables_are_freed_with_the_module():
    tables = tables_of()
    sparse = tables.optimizer()
    tables(ids(1))["t"].sum().backward()
    engine = weakref.ref(tables._steps.recorder.engine)
    del tables, sparse
    gc.collect()
    assert engine() is None


def test_autocast_leaves_the_tables_in_float32():
    model, scorer = Model(), torch.nn.Linear(1, 1)
    sparse = model.tables.optimizer()
    with torch.autocast("cpu", torch.bfloat16):
        weights = scorer(torch.ones(2, 1)).flatten()
        activations = model.tables({"t": bags([1, 2], weights=weights), "u": torch.tensor([3])})
        loss = model.top(activations.array).sum()
    assert (weights.dtype, activations.array.dtype, loss.dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    loss.backward()
    sparse.step()
    assert scorer.weight.grad.item() != 0
    assert model.tables.retrieve("t")["momenta"].any(1).tolist() == [False, True, True] + [False] * 5


def test_a_model_that_is_cast_gets_activations_of_its_dtype():
    wide, usual = train(Model().double(), [0]), train(Model(), [0])
    assert wide.tables(batch_of(0))["t"].dtype == torch.float64
    assert_same_state(wide.tables, usual.tables, exactly=False)


def test_moves_that_the_tables_cannot_follow_raise():
    with pytest.raises(er.InvalidArgumentError, match="cannot move to meta"):
        Model().to("meta")
    with pytest.raises(er.InvalidArgumentError, match="shared memory"):
        Model().share_memory()


def test_forked_workers_can_look_up_while_the_parent_trains():
    model = Model()
    expected = [model.tables(batch_of(seed, 4096)).array.detach() for seed in range(4)]

    @torch.no_grad()
    def collate(seed):
        return model.tables(batch_of(seed, 4096)).array

    loader = torch.utils.data.DataLoader(
        range(4), None, collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for found, rows in zip(loader, expected, strict=True):
        train(model, [0])
        assert torch.equal(found, rows)


def test_a_step_starts_no_threads_beside_torchs(monkeypatch):
    er.set_num_threads(torch.get_num_threads())
    tables = tables_of()
    sparse, batch = tables.optimizer(), er.Batch(["t"], torch.zeros(40_000, dtype=torch.int64), torch.arange(40_001))
    monkeypatch.setattr(pool, "_current", None)
    tables(batch).array.sum().backward()
    sparse.step()
    assert pool._current is None


def test_torchs_threads_give_the_same_bits_and_a_forked_child_does_without_them():
    def work():
        tables = Model().tables
        sparse = tables.optimizer()
        tables(batch).array.backward(gradient)
        sparse.step()
        return tables.retrieve("t")["momenta"].tolist()

    batch, gradient, threads = batch_of(0, 20_000), torch.randn(20_000, 8), torch.get_num_threads()
    er.set_num_threads(1)
    expected = work()
    er.set_num_threads(2)
    torch.set_num_threads(2)
    try:
        assert work() == expected
        tables = Model().tables.requires_grad_(False)
        child = multiprocessing.get_context("fork").Process(target=tables, args=[batch], daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        torch.set_num_threads(threads)


class ByFeature(Model):
    def forward(self, batch):
        activations = self.tables(batch)
        return self.top(torch.cat([activations["t"], activations["t"].sin()], 1)).square().mean()


@pytest.mark.parametrize("kind", [Model, ByFeature])
def test_a_compiled_model_trains_the_same_and_compiles_once(kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = kind()
    train(torch.compile(model, backend=backend), range(4))
    assert len(graphs) == 1
    assert_same_state(model, train(kind(), range(4)), exactly=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_records_once(reentrant):
    model = Model(er.optimizers.SGD())
    sparse, one = model.tables.optimizer(), torch.ones((), requires_grad=True)
    torch.utils.checkpoint.checkpoint(lambda x: x * model(batch_of(0)), one, use_reentrant=reentrant).backward()
    sparse.step()
    assert_same_state(model, train(Model(er.optimizers.SGD()), [0]))


def test_a_whole_step_can_be_compiled():
    def trained(compile):
        model, scaler = Model(er.optimizers.SGD(learning_rate=1.0)), torch.amp.GradScaler("cpu", 4.0)
        sparse = model.tables.optimizer()

        @compile
        def step(batch):
            scaler.scale(model(batch)).backward()
            scaler.unscale_(sparse)
            torch.nn.utils.clip_grad_norm_(model.tables.parameters(), 0.01)
            scaler.step(sparse)
            scaler.update()
            model.zero_grad()

        for seed in range(3):
            step(batch_of(seed))
        return model

    assert_same_state(trained(torch.compile(backend="eager")), trained(lambda step: step), exactly=False)


def test_a_hook_may_change_the_state_before_it_is_loaded():
    tables, source = tables_of(seed=1), tables_of()
    tables.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(source.state_dict()))
    tables.load_state_dict({})
    assert_same_state(tables, source)


def test_the_state_of_read_only_keys_loads_into_an_ordinary_module(tmp_path):
    def keyed(optimizer):
        table = er.TableConfig("t", vocabulary_size=8, dim=4, optimizer=optimizer, keys=er.DynamicKeys())
        return embedrock.torch.Embedding({"t": er.FeatureConfig(table)})

    trained, other = keyed(er.optimizers.SGD()), keyed(None)
    trained.optimizer().step(lambda: trained(ids(-5, 2**40)).array.sum().backward())
    trained.save(tmp_path)
    other.load_state_dict(embedrock.torch.Embedding.restore(tmp_path, read_only=True).state_dict())
    assert other(ids(2**40)).array.all()
    assert torch.equal(other(ids(2**40)).array, trained(ids(2**40)).array)
