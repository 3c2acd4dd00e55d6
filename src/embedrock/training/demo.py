"""Trains on a generated click log, through the same path as any other file."""

import tempfile
from pathlib import Path
from typing import Any

from embedrock.data.synthetic import write_click_log
from embedrock.models import metrics
from embedrock.models.listener import Listener
from embedrock.training.options import Job
from embedrock.training.run import run

_EPOCHS = 3


def run_demo(rows: int, out: str | None, device: str, listener: Listener) -> dict[str, Any]:
    """Return the run's results, and `best_possible_auc`: the AUC of the true probabilities on the test rows."""
    with tempfile.TemporaryDirectory(prefix="embedrock-demo-") as folder:
        train, test = Path(folder, "generated-train.tsv"), Path(folder, "generated-test.tsv")
        with train.open("wb") as file:
            write_click_log(file, rows, seed=0)
        with test.open("wb") as file:
            labels, chances = write_click_log(file, rows // 5, seed=1)
        job = Job(train, test=test, out=out, device=device, options={"epochs": _EPOCHS})
        results = run(job, listener).results
    return results | {"best_possible_auc": metrics.auc(metrics.Scored(labels, chances))}
