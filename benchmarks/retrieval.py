"""Times a two-tower epoch beside torch, and the exact search beside FAISS.

`python benchmarks/retrieval.py FOLDER` measures accuracy instead, on the public logs there.
"""

import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from timing import medians, print_table

import embedrock as er
from embedrock.backends.cpu.nearest import nearest

ROWS, USERS, LENGTH, DIM, BATCH, SEEDS = 300_000, 20_000, 20, 64, 512, range(3)


def generated(items: int) -> dict[str, np.ndarray]:
    """Every item is in some history, and the rest of the choices follow Zipf's law."""
    random = np.random.default_rng(0)
    ids = (items ** random.random((ROWS, 1 + LENGTH))).astype(np.int64)
    ids[:, 1:].flat[random.permutation(ROWS * LENGTH)[:items]] = np.arange(items)
    return {"user": random.integers(USERS, size=ROWS), "item": ids[:, 0].copy(), "history": ids[:, 1:]}


def our_epoch(log: dict[str, np.ndarray]) -> float:
    """The mean of two epochs, with compiling, shuffling and sampling."""
    table = pa.table(log | {"history": pa.FixedSizeListArray.from_arrays(log["history"].ravel(), LENGTH)})
    options = {"model": "two-tower", "item": "item", "sequence": {"history": "item"}, "epochs": 2}
    return ROWS / er.train(table, valid=table[:100], **options).results["examples_per_second"]


def torch_epoch(log: dict[str, np.ndarray], items: int) -> float:
    """The same towers and loss, with sparse tables, but no prior, id dropout or average of the weights."""
    import torch
    from torch import nn

    tables = nn.ModuleList(nn.Embedding(size, DIM, sparse=True) for size in (USERS, items))
    for table in tables:
        nn.init.normal_(table.weight, std=0.01)
    mix, mlp = (
        nn.Linear(2 * DIM, DIM),
        nn.Sequential(nn.Linear(2 * DIM, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, DIM)),
    )
    places = nn.Parameter(torch.arange(LENGTH) * -0.2)
    optimizers = (
        torch.optim.SparseAdam(tables.parameters(), 0.02),
        torch.optim.Adam([places, *mix.parameters(), *mlp.parameters()], 0.002, fused=True),
    )
    user, item, history = (torch.from_numpy(x) for x in log.values())
    corrections = torch.log(BATCH * torch.bincount(item, minlength=items) / ROWS + BATCH / items)
    start = time.perf_counter()
    for rows in torch.randperm(ROWS).split(BATCH):
        pooled = 4 * places.softmax(0) @ tables[1](history[rows])
        x = nn.functional.dropout(torch.cat([pooled, tables[0](user[rows])], 1), 0.3)
        ids = torch.cat([item[rows], torch.randint(items, (BATCH,))])
        logits = (mix(x) + mlp(x)) @ tables[1](ids).T
        others = (logits - corrections[ids]).masked_fill(item[rows, None] == ids, -torch.inf)
        nn.functional.softplus(others.logsumexp(1) - logits.diagonal()).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return time.perf_counter() - start


def speed() -> None:
    import faiss

    table = []
    for items in 10_000, 1_000_000:
        log = generated(items)
        ours, theirs = np.median([(our_epoch(log), torch_epoch(log, items)) for _ in range(3)], axis=0)
        table.append([f"{items:,}", f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}"])
    print_table(["items", "an epoch", "torch", "times as fast"], table)

    random, index, table = np.random.default_rng(0), faiss.IndexFlatIP(DIM), []
    index.add(vectors := random.standard_normal((1_000_000, DIM), np.float32))
    for count in 1000, 1:
        queries = random.standard_normal((count, DIM), np.float32)
        np.testing.assert_allclose(nearest(queries, vectors, 10)[1], index.search(queries, 10)[0], rtol=1e-5)
        sides = {
            "ours": lambda _, x=queries: nearest(x, vectors, 10),
            "faiss": lambda _, x=queries: index.search(x, 10),
        }
        ours, theirs = medians(sides, calls=1, rounds=3).values()
        table.append([f"{count:,}", f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.1f}"])
    print_table(["queries", "the top 10 of 1,000,000", "FAISS", "times as fast"], table)


def accuracy(folder: Path) -> None:
    def read(name: str) -> list[pd.DataFrame]:
        return [pd.read_csv(folder / name / f"{split}.csv.gz") for split in ("train", "valid", "test")]

    def measure(found: np.ndarray, items: pd.Series) -> tuple[float, float]:
        hits = found == items.astype(str).to_numpy()[:, None]
        return hits.sum() / len(hits), np.mean(hits @ (1 / np.log2(np.arange(2, 12))))

    log = pd.concat(read("deskdrop"), ignore_index=True)[["person_id", "article_id", "history"]]
    age, size = log.groupby("person_id").cumcount(ascending=False), log.groupby("person_id").transform("size")
    last_out = [log[(age > 1) | (size < 5)], log[(age == 1) & (size >= 5)], log[(age == 0) & (size >= 5)]]
    logs = {
        "movielens_next": ("user_id", "movie_id", read("movielens_next")),
        "deskdrop": ("person_id", "article_id", last_out),
    }
    table = []
    for name, (user, item, (train, valid, test)) in logs.items():
        options: dict[str, Any] = {"model": "two-tower", "item": item, "sequence": {"history": item}, "group": user}
        seen, columns = pd.concat([train, valid]), [user, item, "history"]
        models = (er.train(train[columns], valid=valid, seed=seed, **options) for seed in SEEDS)
        ours = np.mean([measure(model.recommend(test, seen=seen)[0], test[item]) for model in models], axis=0)
        popular, known = train[item].value_counts().index, seen.groupby(user)[item].agg(list)
        theirs = measure(np.array([popular[~popular.isin(known[x])][:10] for x in test[user]], str), test[item])
        table.append([name, *("{:.4f}, {:.4f}".format(*x) for x in (ours, theirs))])
    print_table(["recall@10, NDCG@10", "two-tower", "the most popular"], table)

    table = []
    for name, item, others in (
        ("movielens_timed", "movie_id", ["rating"]),
        ("deskdrop", "article_id", ["bookmarked", "commented"]),
    ):
        train, valid, test = read(name)
        common, sequence = {"valid": valid, "test": test, "label": "liked", "time": "timestamp"}, {"history": item}
        ways = {"ignore": [*others, "history"]}, {"sequence": sequence}, {"sequence": sequence, "model": "din"}
        runs = [[er.train(train, seed=seed, **common, **{"ignore": others, **way}) for seed in SEEDS] for way in ways]
        table.append([name, *(f"{np.mean([run.results['test']['auc'] for run in own]):.4f}" for own in runs)])
    print_table(["test AUC", "no history", "its mean", "din"], table)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    accuracy(Path(sys.argv[1])) if sys.argv[1:] else speed()
