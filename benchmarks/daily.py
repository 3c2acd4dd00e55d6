"""The daily loop on two timed logs: continuing a model beside retraining it, and several labels beside one.

`python benchmarks/daily.py FOLDER` reads `deskdrop` and `movielens_timed` there, as `quality.py` does.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from timing import print_table

import embedrock as er

PERIODS, SEEDS = 10, range(3)
LABELS = ["liked", "bookmarked", "commented"]
LOGS = {"deskdrop": ("person_id", LABELS[1:]), "movielens_timed": ("user_id", ["rating"])}


def read(folder: Path, name: str) -> list[pd.DataFrame]:
    parts = (folder / name / f"{split}.csv.gz" for split in ("train", "valid", "test"))
    return [pd.read_csv(path).drop(columns=["history"]) for path in parts]


def by_period(log: pd.DataFrame, *, continues: bool, **options: Any) -> tuple[float, float]:
    """Predict each period by the model of those before it. Return the mean AUC, and the seconds of the last run."""
    bounds, aucs = np.linspace(0, len(log), PERIODS + 1).astype(int), []
    with tempfile.TemporaryDirectory() as out:
        for day in range(1, PERIODS):
            rows, start = log[bounds[day - 1] * continues : bounds[day]], time.perf_counter()
            model = er.train(rows, out=out, init_model=out if continues and day > 1 else None, **options)
            seconds = time.perf_counter() - start
            aucs.append(model.evaluate(log[bounds[day] : bounds[day + 1]])["auc"])
    return np.mean(aucs), seconds


def main(folder: Path) -> None:
    periods, futures = [], []
    for name, (user, others) in LOGS.items():
        train, valid, test = (part.drop(columns=others) for part in read(folder, name))
        options, log = {"label": "liked", "time": "timestamp"}, pd.concat([train, valid, test], ignore_index=True)
        row = [name]
        for continues in False, True:
            runs = [by_period(log, continues=continues, seed=seed, **options) for seed in SEEDS]
            row.append("{:.4f}, {:.1f} s".format(*np.mean(runs, axis=0)))
        periods.append(row)
        past, row = log[: -len(test)], [name]
        for refit in False, True:
            runs = [er.train(past, test=test, group=user, refit=refit, seed=seed, **options).results for seed in SEEDS]
            row.append("{:.4f}, {:.4f}".format(*np.mean([[x["test"]["auc"], x["test"]["gauc"]] for x in runs], axis=0)))
        futures.append(row)
    print_table(["mean AUC, last run", "retrained", "continued"], periods)
    print_table(["test AUC, GAUC", "--time", "with --refit"], futures)

    train, valid, test = read(folder, "deskdrop")

    def aucs(**options: Any) -> np.ndarray:
        runs = [er.train(train, valid=valid, test=test, time="timestamp", seed=seed, **options) for seed in SEEDS]
        metrics = [run.results["test"] for run in runs]
        return np.mean([[own["auc"] for own in x.get("labels", {"": x}).values()] for x in metrics], axis=0)

    singles = np.concatenate([aucs(label=label, ignore=[x for x in LABELS if x != label]) for label in LABELS])
    rows = {"three models": singles, "one model": aucs(labels=LABELS)}
    print_table(
        ["test AUC", *LABELS, "mean"], [[x, *(f"{y:.4f}" for y in (*own, own.mean()))] for x, own in rows.items()]
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
