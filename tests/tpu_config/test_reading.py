"""Both encodings of a configuration give the same plain data, and what cannot be honoured is refused by name."""

import subprocess
import sys

import pytest
from conformance import VECTORS

import embedrock as er
from embedrock import tpu_config

BINARY = VECTORS / "tpu_config" / "config.pb"
TEXT = VECTORS / "tpu_config" / "config.pbtxt"


def table(parameters="adagrad {}", name="t", extra=""):
    descriptor = f'name: "{name}" vocabulary_size: 4 dimension: 2 {extra} optimization_parameters {{ {parameters} }}'
    return f"table_descriptor {{ {descriptor} }}\n"


def test_every_kind_of_source_gives_the_same():
    expected = tpu_config.read(BINARY)
    data = BINARY.read_bytes()
    for source in (str(BINARY), data, bytearray(data), memoryview(data), TEXT, TEXT.read_text(), expected.text):
        assert tpu_config.read(source) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_as_editors_save_it(encoding, newline):
    text = f"\n# Café\n{TEXT.read_text()}".replace("\n", newline)
    assert tpu_config.read(text.encode(encoding)) == tpu_config.read(BINARY)


def test_an_absent_number_is_zero_but_an_absent_limit_is_none():
    (read,) = tpu_config.read(table("momentum {} clipping_limits { lower {} } gradient_clipping_limits {}")).tables
    assert read.keywords == {
        "learning_rate": 0,
        "momentum": 0,
        "use_nesterov": False,
        "clip_weight_min": 0,
        "clip_weight_max": None,
        "clipvalue": None,
        "weight_decay_factor": None,
        "multiply_weight_decay_factor_by_learning_rate": False,
        "use_gradient_accumulation": True,
    }


def test_an_infinite_limit_is_an_open_side():
    (read,) = tpu_config.read(table("adagrad {} clipping_limits { lower { value: -inf } upper { value: 2 } }")).tables
    assert (read.keywords["clip_weight_min"], read.keywords["clip_weight_max"]) == (None, 2)


def test_floats_are_the_decimals_that_were_written():
    (read,) = tpu_config.read(table("adam { beta1: 0.9 epsilon: 1e-7 use_non_lazy_adam: true }")).tables
    assert (read.keywords["beta_1"], read.keywords["epsilon"], read.keywords["lazy_adam"]) == (0.9, 1e-7, False)


def test_unnamed_features_are_named_by_position():
    read = tpu_config.read(table() + 'feature_descriptor { name: "a" } feature_descriptor { input_shape: [2, 3] }')
    assert [(feature.name, feature.input_shape) for feature in read.features] == [("a", None), ("feature_1", (2, 3))]


def test_an_older_configuration_gets_a_feature_for_each_table():
    read = tpu_config.read(table(extra="num_features: 3") + table(name="u") + "batch_size_per_tensor_core: 4")
    assert [(feature.name, feature.input_shape) for feature in read.features] == [("t", (12,)), ("u", None)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (table("lion { beta1: 0.9 }"), "table 't' uses the optimizer lion"),
        (table('user_defined_program { program { name: "f" computations { id: 1 } } }'), "user_defined_program"),
        *(
            (table(f"{name} {{}}"), f"uses the optimizer {name}")
            for name in ("bounded_adagrad", "online_yogi", "assign", "frequency_aware_adagrad")
        ),
        (b"\n\x0f\n\x01t\x10\x04*\x08\xea\x01\x05\rfff?", "table 't' uses the optimizer lion"),
        (b"\n\x0c\n\x01t\x10\x04*\x05\x1a\x00\xf8\x01\x01", r"\[0\].optimization_parameters has a field numbered 31"),
        (BINARY.read_bytes() + b"\x30\x07", "sharding_strategy has the value 7"),
        (table("adagrad { initial_accumulator: 1 }"), "initial_accumulator"),
        (table("adagrad {} adam {}"), "adam.*adagrad"),
        (table(""), "table 't' has no optimizer"),
        (table(name=""), r"table_descriptor\[0\] has no name"),
        (table() + table(), "2 tables are named 't'"),
        (table() + 'feature_descriptor { name: "a" }' * 2, "2 features are named 'a'"),
        (table() + "feature_descriptor { table_id: 1 }", "table_id 1, but the ids are 0 to 0"),
        (table() + "feature_descriptor { table_id: -1 }", "table_id -1"),
        (table() + "feature_descriptor { input_shape: 0 }", r"input_shape \[0\]"),
        (table() + table(name="u") + "feature_descriptor {}", "no feature_descriptor uses table 'u'"),
        (table(extra="num_features: -1"), "negative"),
        (table("adagrad {} simulated_quantization { enabled: true }"), "needs both a lower and an upper"),
        (table() + "mode: SLEEPING", "2:7.*SLEEPING"),
        (table()[:-3], "does not parse as text"),
        (BINARY.read_bytes()[:100], "100 bytes do not parse"),
        (b"# \x81\n", "UTF-8"),
        (b"", "no table_descriptor"),
        ("", "no table_descriptor"),
        ("absent.pbtxt", "'absent.pbtxt' cannot be read"),
        (VECTORS, "cannot be read"),
        (None, "got NoneType"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "source",
)
def test_what_cannot_be_honoured_is_refused_by_name(source, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        tpu_config.read(source)


def test_protobuf_is_imported_only_when_needed_and_tensorflow_never():
    script = (
        "import sys; from embedrock import tpu_config; assert 'google.protobuf' not in sys.modules;"
        "tpu_config.read(sys.argv[1]); assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, BINARY], check=True)
