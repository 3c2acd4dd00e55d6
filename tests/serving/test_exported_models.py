import subprocess
import sys

import numpy as np
import pytest
from click_logs import make_rows, to_csv

import embedrock as er


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "embedrock", *map(str, arguments)], capture_output=True, text=True)


def test_a_model_with_bfloat16_tables_is_exported_and_predict_reads_the_export(tmp_path):
    clicks, run, small = tmp_path / "clicks.csv", tmp_path / "run", tmp_path / "small"
    clicks.write_text(to_csv(make_rows()))
    model = er.train(clicks, out=run, model="fm", epochs=2, table_dtype="bfloat16")
    assert {feature.table.dtype for feature in er.Embedding.restore(run).features.values()} == {"bfloat16"}
    assert command("export", run, small).returncode == 0
    predictions = np.array(command("predict", small, clicks).stdout.split()[1:], float)
    np.testing.assert_allclose(predictions, model.predict(clicks), atol=0.002)  # rows are within 1/510 of their range
    with pytest.raises(er.InvalidArgumentError, match="an export, which cannot be trained"):
        er.train(clicks, out=small, resume=True)
    with pytest.raises(er.InvalidArgumentError, match="training can continue from"):
        model.export(run)
