"""The stored form of a model's dense half."""

import numpy as np
import pytest

import embedrock as er
from embedrock import checkpoint
from embedrock.models import stored


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learner")
    (folder / "rows.csv").write_text("label,kind\n" + "".join(f"{i % 2},k{i % 4}\n" for i in range(60)))
    er.train(folder / "rows.csv", out=folder / "model", layers=[4], batch_norm=True, epochs=1)
    return folder


def test_an_export_predicts_without_the_dense_optimizers_slots(run, tmp_path):
    model = er.Model.load(run / "model")
    model.export(tmp_path / "export", dtype="float32")
    with checkpoint.reading(tmp_path / "export") as reader:
        assert {name.split("/")[1] for name in reader.arrays if name.startswith("dense/")} == {
            "parameters",
            "statistics",
        }
    exported = er.Model.load(tmp_path / "export")
    np.testing.assert_array_equal(exported.predict(run / "rows.csv"), model.predict(run / "rows.csv"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda section: section.pop("output"), "malformed"),
        (lambda section: section["settings"].update(unheard_of=1), "malformed"),
        (lambda section: section["settings"].update(layers=[5]), "has shape"),
    ],
)
def test_a_model_that_disagrees_with_itself_is_refused(run, damage, message):
    with checkpoint.reading(run / "model") as reader:
        damage(reader.sections["model"])
        with pytest.raises(er.InvalidArgumentError, match=message):
            stored.read(reader, "cpu")


def test_a_model_without_its_dense_slots_does_not_pass_for_an_export(run):
    with checkpoint.reading(run / "model") as reader:
        for name in [name for name in reader.arrays if name.startswith(("dense/momenta", "dense/velocities"))]:
            del reader.arrays[name]
        with pytest.raises(er.InvalidArgumentError, match="dense/momenta"):
            stored.read(reader, "cpu")
