"""The default model's test AUC, logloss and time, beside logistic regression, LightGBM and CatBoost.

pip install '.[benchmark]'
python benchmarks/quality.py FOLDER [SET ...]

Each set is a folder inside FOLDER, with a binary label, and one CSV or TSV file each named train, valid and test.
"""

import functools
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from timing import print_table

import embedrock as er

SPLITS, SEEDS, PATIENCE = ("train", "valid", "test"), 3, 50
OPTIONS: dict[str, dict[str, Any]] = {
    "movielens": {"label": "liked"},
    "movielens_timed": {"label": "liked", "ignore": ["timestamp", "history", "rating"]},
    "deskdrop": {"label": "liked", "ignore": ["timestamp", "history", "bookmarked", "commented"]},
}
"""For the sets in docs/accuracy.md that need any."""


class Table:
    """Holds all of a set's rows for the peers, with the column types that Embedrock chose."""

    def __init__(self, files: Mapping[str, Path], results: Mapping[str, Any]) -> None:
        label, kinds = results["label"]["name"], {column["name"]: column["kind"] for column in results["columns"]}
        read = functools.partial(pd.read_csv, sep="\t" if ".tsv" in files["train"].suffixes else ",", dtype=str)
        names = None if label in read(files["train"], nrows=0) else [label, *kinds]
        frame = pd.concat({split: read(file, names=names) for split, file in files.items()})
        self.train, self.valid, self.test = (frame.index.get_level_values(0) == split for split in SPLITS)
        self.labels = frame[label].astype(int).to_numpy()
        self.numbers = frame[[name for name in kinds if kinds[name] == "number"]].astype(float)
        self.categories = frame[[name for name in kinds if kinds[name] not in ("number", "list", "ignored")]].fillna("")
        items = TfidfVectorizer(token_pattern=r"[^|]+", use_idf=False, norm="l1")
        lists = [frame[name].fillna("") for name in kinds if kinds[name] == "list"]
        self.lists = [items.fit(column[self.train]).transform(column) for column in lists]

    def for_trees(self, categories: pd.DataFrame) -> pd.DataFrame:
        items = [pd.DataFrame(x.toarray(), categories.index).add_prefix(f"{i}_") for i, x in enumerate(self.lists)]
        return pd.concat([categories, self.numbers, *items], axis=1)


def logistic_regression(table: Table) -> np.ndarray:
    def bucketed(x: pd.Series) -> np.ndarray:
        edges = np.unique(np.nanquantile(x[table.train], np.arange(1, 32) / 32))
        return np.where(x.isna(), -1, np.searchsorted(edges, x)).astype(str)

    values = table.categories.assign(**{name: bucketed(x) for name, x in table.numbers.items()})
    one_hot = OneHotEncoder(min_frequency=2, handle_unknown="infrequent_if_exist").fit(values[table.train])
    x, y = sparse.hstack([one_hot.transform(values), *table.lists], "csr"), table.labels
    models = [LogisticRegression(C=c, max_iter=1000).fit(x[table.train], y[table.train]) for c in np.logspace(-2, 1, 7)]
    best = max(models, key=lambda model: roc_auc_score(y[table.valid], model.decision_function(x[table.valid])))
    return best.predict_proba(x[table.test])[:, 1]


def light_gbm(table: Table) -> np.ndarray:
    x, y = table.for_trees(table.categories.astype("category")), table.labels
    train, valid = (lightgbm.Dataset(x[rows], y[rows]) for rows in (table.train, table.valid))
    settings = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "verbose": -1}
    model = lightgbm.train(settings | {"early_stopping_round": PATIENCE}, train, 2000, [valid])
    return model.predict(x[table.test])


def cat_boost(table: Table) -> np.ndarray:
    x, y = table.for_trees(table.categories), table.labels
    model = catboost.CatBoostClassifier(eval_metric="AUC", early_stopping_rounds=PATIENCE, allow_writing_files=False)
    valid = x[table.valid], y[table.valid]
    model.fit(x[table.train], y[table.train], cat_features=list(table.categories), eval_set=valid, verbose=False)
    return model.predict_proba(x[table.test])[:, 1]


PEERS: dict[str, Callable[[Table], np.ndarray]] = {
    "logistic regression": logistic_regression,
    "LightGBM": light_gbm,
    "CatBoost": cat_boost,
}


def measure(folder: Path) -> Iterator[str]:
    """Yield a cell for each recipe, with means over seeds, one for each peer, and the AUC's standard error."""
    cell = "{:.4f} / {:.4f} / {:.1f} s".format
    files = {split: next(folder.glob(f"{split}.*")) for split in SPLITS}
    train = functools.partial(er.train, files["train"], valid=files["valid"], test=files["test"])
    for recipe in "averaged", "classic":
        runs = [train(recipe=recipe, seed=seed, **OPTIONS.get(folder.name, {})).results for seed in range(SEEDS)]
        yield cell(*np.mean([(x["test"]["auc"], x["test"]["logloss"], x["seconds"]["total"]) for x in runs], axis=0))
    table = Table(files, runs[0])
    for peer in PEERS.values():
        start, labels, predictions = time.perf_counter(), table.labels[table.test], peer(table)
        yield cell(roc_auc_score(labels, predictions), log_loss(labels, predictions), time.perf_counter() - start)
    resamples = np.random.default_rng(0).integers(len(labels), size=(200, len(labels)))
    yield f"{np.std([roc_auc_score(np.asarray(labels)[rows], predictions[rows]) for rows in resamples]):.4f}"


def main(folder: str, *names: str) -> None:
    warnings.filterwarnings("ignore", module="embedrock")
    print_table(["data", "Embedrock", "`--recipe classic`", *PEERS, "standard error"], [])
    for name in names or sorted(file.parent.name for file in Path(folder).glob("*/train.*")):
        try:
            cells = [*measure(Path(folder, name))]
        except er.InvalidArgumentError as error:
            cells = [f"skipped: {error}"]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
