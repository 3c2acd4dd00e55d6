"""The engine that a TPU configuration describes trains as TensorFlow's kernels do."""

import contextlib
import copy
import json
import pickle

import numpy as np
import pytest
from conformance import VECTORS, tensors
from hypothesis import given
from hypothesis import strategies as st

import embedrock as er

FOLDER = VECTORS / "tpu_config"
EXPECTED = json.loads((FOLDER / "config.expected.json").read_text())
TRAINING = json.loads((FOLDER / "training.json").read_text())


def config_of(*parameters, size="vocabulary_size: 4 dimension: 2"):
    return "".join(
        f'table_descriptor {{ name: "t{i}" {size} optimization_parameters {{ {each} }} }}'
        for i, each in enumerate(parameters)
    )


def tagged(*tags):
    return config_of(*(f"adagrad {{}} learning_rate {{ dynamic {{ tag: {tag} }} }}" for tag in tags))


@pytest.mark.parametrize("file", ["config.pb", "config.pbtxt"])
def test_the_sample_gives_the_expected_tables_and_features(file):
    engine = er.Embedding.from_tpu_config(FOLDER / file, device="reference")
    assert [(name, feature.table.name) for name, feature in engine.features.items()] == [
        (feature["name"], feature["table"]) for feature in EXPECTED["features"]
    ]
    assert engine.num_learning_rate_tags == EXPECTED["num_learning_rate_tags"]
    tables = {feature.table.name: feature.table for feature in engine.features.values()}
    for expected in EXPECTED["tables"]:
        keywords = dict(expected["hyperparameters"])
        if (tag := expected["learning_rate_tag"]) is not None:
            keywords["learning_rate"] = er.DynamicLearningRate(tag=tag)
        if "clipvalue" in keywords:
            keywords["clipvalue"] = (-keywords["clipvalue"], keywords["clipvalue"])
        assert tables[expected["name"]] == er.TableConfig(
            expected["name"],
            vocabulary_size=expected["vocabulary_size"],
            dim=expected["dim"],
            optimizer=getattr(er.optimizers, expected["optimizer"])(**keywords),
        )
        assert list(engine.retrieve(expected["name"])) == ["parameters", *expected["slots"]]


def test_the_sample_trains_to_the_expected_state(device):
    engine = er.Embedding.from_tpu_config((FOLDER / "config.pb").read_bytes(), device=device)
    for table, state in TRAINING["initial"].items():
        engine.load(table, tensors(state))
    for step in TRAINING["steps"]:
        engine.apply_gradients(tensors(step["ids"]), tensors(step["gradients"]), learning_rates=step["learning_rates"])
    for table, state in TRAINING["final"].items():
        for slot, array in tensors(state).items():
            np.testing.assert_allclose(engine.retrieve(table)[slot], array, rtol=1e-5, atol=1e-5, err_msg=table)


def test_combiners_seed_and_quantization_reach_the_tables():
    limits = "clipping_limits { lower {} upper { value: 1 } }"
    config = config_of("adagrad {}", f"adagrad {{}} simulated_quantization {{ enabled: true num_buckets: 3 {limits} }}")
    engine = er.Embedding.from_tpu_config(config, combiners={"t1": "sqrtn"}, seed=3)
    first, second = (feature.table for feature in engine.features.values())
    assert (first.combiner, second.combiner) == ("mean", "sqrtn")
    assert second.quantization_config == er.QuantizationConfig(num_buckets=3, lower=0, upper=1)
    np.testing.assert_equal(engine.retrieve("t0"), er.Embedding(engine.features, seed=3).retrieve("t0"))
    with pytest.raises(er.InvalidArgumentError, match=r"combiners.*'t2'"):
        er.Embedding.from_tpu_config(config, combiners={"t2": "sum"})


def test_copies_and_checkpoints_keep_the_configuration(tmp_path):
    config = config_of("adagrad {}") + "sharding_strategy: MOD"
    engine = er.Embedding.from_tpu_config(config)
    engine.save(tmp_path)
    for other in (er.Embedding.restore(tmp_path), copy.deepcopy(engine), pickle.loads(pickle.dumps(engine))):
        with other.as_default():
            shard = er.raw_ops.RetrieveTPUEmbeddingAdagradParameters(2, 1, table_id=0, config=config)
        np.testing.assert_array_equal(shard.parameters, engine.retrieve("t0")["parameters"][1::2])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tagged(0, 2, 2), "tag 1 is missing: tag 2 .* 2 distinct"),
        (tagged(1), "tag 0 is missing: tag 1 .* 1 distinct"),
        (tagged(-1, 0), "tag 0 is missing: tag -1"),
        (config_of("adam {}"), "Table 't0': Adam's epsilon .* left out is 0"),
        (config_of("adagrad {} learning_rate { constant: nan }"), "Table 't0'.*learning_rate"),
        (config_of("adagrad {}", size="dimension: 2"), "Table 't0': vocabulary_size"),
        (config_of("adagrad {}", size=f"vocabulary_size: {2**50} dimension: 2"), "memory"),
        (config_of("frequency_estimator { tau: 0.1 max_delta: 9 }"), "dim must be 1"),
        (
            config_of("adagrad {} gradient_accumulation_status: DISABLED gradient_clipping_limits { upper {} }"),
            "use_gradient_accumulation",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_values_that_cannot_train_are_refused(config, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.Embedding.from_tpu_config(config)


@given(data=st.data(), file=st.sampled_from(["config.pb", "config.pbtxt"]))
def test_damage_never_raises_anything_but_our_error(data, file):
    """The formats have no checksum, so damage can also leave a valid configuration."""
    damaged = bytearray((FOLDER / file).read_bytes())
    position = data.draw(st.integers(0, len(damaged) - 1))
    damaged[position] ^= 1 << data.draw(st.integers(0, 7))
    for source in (damaged, damaged[:position]):
        with contextlib.suppress(er.InvalidArgumentError):
            assert er.Embedding.from_tpu_config(source, device="reference").features
