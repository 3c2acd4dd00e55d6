"""The tools that surround a torch model: Lightning, data loaders, distributed checkpoints, and torch's own settings."""

import copy
import inspect
import io
import types
import warnings

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch_models import Shop, Twins, assert_same_weights
from torch_modules import SPARSE_ADAM, Model, assert_same_state, bags, batch_of, ids, tables_of, train

import embedrock as er
import embedrock.torch
from embedrock.backends import threads
from embedrock.backends.cpu import pool
from embedrock.torch import distributed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
QUIETLY = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
QUIETLY |= {"accelerator": "cpu", "max_epochs": 1}
X = bags([1, 2], [3], [], [4], weights=torch.ones(4))
BATCHES = [{"t": bags([1, 2], [3]), "u": bags([], [4])}, er.Batch(["t", "u"], X.values, X.offsets, X.weights)]


def test_lightning_trains_on_our_batches():
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return self.model.tables.optimizer()

    task, expected = Task(), Model()
    trainer = lightning.Trainer(gradient_clip_val=0.01, **QUIETLY)
    trainer.fit(task, torch.utils.data.DataLoader(BATCHES, None))
    sparse = expected.tables.optimizer()
    for batch in BATCHES:
        expected(batch).backward()
        nn.utils.clip_grad_norm_(expected.tables.parameters(), 0.01)
        sparse.step()
        sparse.zero_grad()
    assert_same_state(task.model, expected)


def test_a_data_loader_pins_every_tensor(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: "pinned")  # it takes a GPU
    features, batch = torch.utils.data._utils.pin_memory.pin_memory(BATCHES)
    assert vars(features["u"]) == {"values": "pinned", "offsets": "pinned", "weights": None}
    assert vars(batch) == {"keys": ["t", "u"], "values": "pinned", "offsets": "pinned", "weights": "pinned"}


def test_introspection_never_raises():
    twins, tables = Twins(Shop()), tables_of()
    for x in (tables, tables.optimizer(), twins.sparse, twins.ours.items):
        assert "state_dict" in dict(inspect.getmembers(x))
    assert hasattr(tables, "join_process_group")
    with pytest.raises(er.InvalidArgumentError, match="group="):
        torch.distributed.algorithms.join.Join([tables])


def odd_names(seed):
    configs = [
        er.TableConfig(name, vocabulary_size=8, dim=4, optimizer=SPARSE_ADAM, dtype=dtype)
        for name, dtype in [("training", "bfloat16"), ("a.b", "float32")]
    ]
    model = Model(seed=seed)
    model.tables = embedrock.torch.Embedding(dict(zip("tu", map(er.FeatureConfig, configs), strict=True)), seed=seed)
    return train(model, [seed] * seed)


def converted(seed):
    twins = Twins(Shop(seed), "SparseAdam")
    for _ in range(seed):
        twins.step(Shop.batch(seed))
    return twins.ours


@pytest.mark.parametrize("make", [odd_names, converted])
def test_a_distributed_checkpoint_loads_in_place(make, tmp_path):
    saved, first, second, third = make(2), make(0), make(1), make(1)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(second), checkpoint_id=tmp_path)
    set_model_state_dict(second, state)
    set_model_state_dict(third, get_model_state_dict(saved), options=StateDictOptions(strict=True))
    for model in (first, second, third):
        assert_same_state(model, saved)


def test_a_distributed_checkpoint_says_what_it_cannot_load_in_place(tmp_path):
    table = er.TableConfig("t", vocabulary_size=8, dim=4, keys=er.DynamicKeys())
    keyed, plain = embedrock.torch.Embedding({"t": er.FeatureConfig(table)}), tables_of(None)
    dcp.save({"keyed": keyed, "plain": plain}, checkpoint_id=tmp_path / "dcp")
    with pytest.warns(UserWarning, match="load_state_dict"):
        dcp.load({"keyed": keyed.state_dict()}, checkpoint_id=tmp_path / "dcp")
    plain.save(tmp_path / "own")
    mapped = plain.restore(tmp_path / "own", read_only=True)
    with pytest.warns(UserWarning, match="read-only"):
        dcp.load({"plain": mapped.state_dict()}, checkpoint_id=tmp_path / "dcp")


def test_what_is_made_from_a_state_dict_is_plain_tensors():
    state = tables_of().state_dict()
    torch.save(state, file := io.BytesIO())
    assert b"embedrock" not in file.getvalue()
    for made in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(state), {k: x + 1 for k, x in state.items()}):
        assert [(type(x), vars(x)) for x in made.values()] == [(torch.Tensor, {})] * 2
    assert torch.equal(nn.Embedding.from_pretrained(state["t.parameters"]).weight, state["t.parameters"])


def test_a_subclass_saves_its_own_parameters_and_loads_an_older_state_without_them():
    def scaled(value):
        tables = tables_of()
        tables.scale = nn.Parameter(torch.tensor(value))
        return tables

    tables, older = scaled(1.0), tables_of().state_dict()
    tables.load_state_dict(scaled(2.0).state_dict())
    assert tables.scale == 2
    assert tables.load_state_dict(older, strict=False).missing_keys == ["scale"]
    older._metadata[""]["version"] = 1
    tables.load_state_dict(older)


@pytest.mark.parametrize("dense_owns", ["top", ""])
def test_tables_that_never_step_are_reported_and_accumulation_is_not(dense_owns):
    model = Model()
    sparse, dense = model.tables.optimizer(), torch.optim.SGD(model.get_submodule(dense_owns).parameters())
    with warnings.catch_warnings(action="error"):
        for _ in range(64):
            sum(model(batch_of(0)) for _ in range(9)).backward()
        sparse.step()

    def forget_the_tables():
        for _ in range(600):
            model(batch_of(0)).backward()
            dense.step()
            dense.zero_grad()

    with pytest.warns(UserWarning, match=r"step\(\)"):
        forget_the_tables()


def test_a_moving_average_says_that_it_misses_the_rows():
    model = Model()
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(train(model, [0]))
    with pytest.warns(UserWarning, match="does not reach their rows"):
        average(batch_of(0))


def test_a_model_built_on_the_meta_device_has_a_handle_of_zero(monkeypatch):
    with torch.device("meta"):
        model = Model(seed=1)
    monkeypatch.setattr(torch, "empty_like", lambda x, **options: torch.full_like(x, torch.nan, **options))
    model.to_empty(device="cpu").load_state_dict(Model().state_dict())
    assert model.tables.handle.tolist() == [0]
    assert_same_state(train(model, [0]), train(Model(), [0]))


def test_activations_have_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        model = train(Model(), [0])
        assert model.tables(batch_of(0)).array.dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert model.tables.state_dict()["t.step_count"] == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_a_dropped_id_once(reentrant):
    tables, one = tables_of(invalid_ids="drop"), torch.ones((), requires_grad=True)
    tables.optimizer()
    torch.utils.checkpoint.checkpoint(
        lambda x: x * tables(ids(-1, 2)).array, one, use_reentrant=reentrant
    ).sum().backward()
    assert tables.dropped_ids == {"t": 1}


@pytest.mark.parametrize("count", [1, 3])
def test_the_module_takes_torchs_number_of_threads_unless_one_was_chosen(count, monkeypatch):
    sizes, before, borrow = set(), torch.get_num_threads(), pool._borrowed
    monkeypatch.setattr(threads, "_chosen", None)
    tables = tables_of()
    monkeypatch.setattr(pool, "_current", None)
    monkeypatch.setattr(pool, "_borrowed", lambda size, team: sizes.add(size) or borrow(size, team))
    torch.set_num_threads(count)
    try:
        tables.optimizer().step(lambda: tables({"t": torch.zeros(20_000, dtype=torch.int64)}).array.sum().backward())
        assert (max(sizes), pool._current) == (count, None)
        er.set_num_threads(2)
        tables(ids(1))
        assert pool._current.threads == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("config", "bound", "expected"),
    [
        ("cpu:gloo,cuda:nccl", None, "cpu"),
        ("cuda:nccl", None, "cuda:1"),
        ("cuda:nccl", torch.device("cuda:3"), "cuda:3"),
    ],
)
def test_a_group_sends_from_the_device_of_its_back_end(config, bound, expected, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert str(distributed._device_of(types.SimpleNamespace(bound_device_id=bound))) == expected


def test_tables_that_step_from_a_fused_optimizers_hook_follow_its_loss_scaling():
    def trained(scale, factors):
        model, scaler = Model(er.optimizers.SGD()), torch.amp.GradScaler("cpu", scale)
        dense, sparse = torch.optim.Adam(model.parameters(), fused=True), model.tables.optimizer()
        dense.register_step_post_hook(lambda *_: sparse.step())
        for factor in factors:
            scaler.scale(model(batch_of(0)) * factor).backward()
            scaler.step(dense)
            scaler.update()
            model.zero_grad()
        return model

    assert_same_state(trained(1024.0, [1, torch.inf, 1]), trained(1.0, [1, 1]), exactly=False)


def test_matching_optimizers_by_their_parameters_is_warned_of():
    model = Model()
    with pytest.warns(UserWarning, match="its own state_dict"):
        dcp.state_dict.get_optimizer_state_dict(model, model.tables.optimizer())


def test_lightning_can_take_turns_between_the_optimizers():
    class Task(lightning.LightningModule):
        def __init__(self, model, optimizers):
            super().__init__()
            self.model, self.given, self.automatic_optimization = model, optimizers, False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(self.model(*batch).square().sum())
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return self.given

    twins = Twins(Shop())
    for model, sparse in zip(twins.models, (twins.their_sparse, twins.sparse), strict=True):
        task = Task(model, [torch.optim.SGD([model.importance, *model.top.parameters()], 0.1), sparse])
        lightning.Trainer(**QUIETLY).fit(task, torch.utils.data.DataLoader([Shop.batch(0), Shop.batch(1)], None))
    assert_same_weights(twins.ours, twins.theirs)
