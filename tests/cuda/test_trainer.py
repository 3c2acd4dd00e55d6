"""A run of the trainer moves between devices at any point: to resume, to export and to predict."""

import numpy as np
import pytest

import embedrock as er

pytestmark = pytest.mark.slow
OPTIONS = {"dim": 2, "layers": [4], "dropout": 0.2, "batch_norm": True, "multi": {"tags": "|"}, "batch_size": 64}


def assert_predict_alike(path, *models):
    np.testing.assert_allclose(*(m.predict(path) for m in models), atol=1e-3)  # Adam's first steps amplify rounding


@pytest.fixture
def rows(tmp_path):
    ids = np.random.default_rng(0).integers(4, size=60)
    (tmp_path / "rows.csv").write_text("label,kind,tags\n" + "".join(f"{i % 2},k{i},{'a|b'[:i]}\n" for i in ids))
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_a_run_resumes_on_the_other_device(rows, tmp_path, devices):
    options = OPTIONS | {"out": tmp_path / "model", "table_dtype": "bfloat16"}
    er.train(rows, epochs=1, device=devices[0], **options)
    resumed = er.train(rows, epochs=2, device=devices[1], resume=True, **options)
    stayed = er.train(rows, epochs=2, **options)
    losses = ([epoch["train"]["logloss"] for epoch in model.results["history"]] for model in (resumed, stayed))
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert_predict_alike(rows, resumed, stayed)


def test_an_export_is_written_and_read_on_either_device(rows, tmp_path):
    er.train(rows, out=tmp_path / "model", epochs=1, **OPTIONS).export(tmp_path / "cpu")
    er.Model.load(tmp_path / "model", device="cuda").export(tmp_path / "cuda")
    assert_predict_alike(rows, er.Model.load(tmp_path / "cuda"), er.Model.load(tmp_path / "cpu", device="cuda"))
