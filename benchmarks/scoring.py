"""Times the scoring of a request beside CatBoost: in Python, as a command, and over HTTP on loopback.

`python benchmarks/scoring.py [FOLDER [SRC]]` keeps the models in FOLDER for the next run. SRC is the `src` folder of
release 0.1.0, whose command is then timed too.
"""

import contextlib
import http.client
import json
import operator
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import catboost
import jiter
import numpy as np
import pandas as pd
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from timing import medians, milliseconds, print_table

import embedrock as er
from embedrock.data.sources.names import CRITEO_CATEGORIES, CRITEO_NUMBERS
from embedrock.data.synthetic import write_click_log

NAMES = [*CRITEO_NUMBERS, *CRITEO_CATEGORIES]
TRAINING_ROWS, REQUESTS, ROWS = 200_000, 50, 200
PATH, SECONDS, ROUNDS = "/v1/models/model:predict", 3, 3


def read(path: Path) -> pd.DataFrame:
    types = dict.fromkeys(CRITEO_NUMBERS, float) | dict.fromkeys(CRITEO_CATEGORIES, str)
    return pd.read_csv(path, sep="\t", names=["label", *NAMES], dtype=types)


def train(folder: Path) -> None:
    for seed, (name, rows) in enumerate({"train": TRAINING_ROWS, "test": REQUESTS * ROWS, "one": 1}.items()):
        with (folder / f"{name}.tsv").open("wb") as file:
            write_click_log(file, rows, seed=seed)
    er.train(folder / "train.tsv", out=folder / "model", epochs=1)
    frame, peer = read(folder / "train.tsv"), catboost.CatBoostClassifier(300, verbose=0, allow_writing_files=False)
    peer.fit(frame[NAMES], frame["label"], cat_features=CRITEO_CATEGORIES).save_model(folder / "peer")


def peer_app() -> Starlette:
    """CatBoost behind the same server, framework and JSON parser, with no checks and no metrics."""
    peer, cells = catboost.CatBoostClassifier().load_model(os.environ["PEER"]), operator.itemgetter(*NAMES)

    async def predict(request: Any) -> JSONResponse:
        rows = jiter.from_json(await request.body(), cache_mode="keys")["instances"]
        return JSONResponse({"predictions": peer.predict_proba([*map(cells, rows)], thread_count=1)[:, 1].tolist()})

    return Starlette(routes=[Route(PATH, predict, methods=["POST"])])


def in_python(folder: Path, rows: list[dict[str, Any]]) -> None:
    """CatBoost gets lists that are ready, and the better of one thread and all."""
    model, peer = er.Model.load(folder / "model"), catboost.CatBoostClassifier().load_model(folder / "peer")

    def compare(size: int) -> list[Any]:
        dicts = [rows[start : start + size] for start in range(0, len(rows), ROWS)]
        lists, frames = [[[*row.values()] for row in some] for some in dicts], [*map(pd.DataFrame, dicts)]
        sides = {
            "ours": lambda i: model.predict(dicts[i]),
            "frame": lambda i: model.predict(frames[i]),
            **{n: lambda i, n=n: peer.predict_proba(lists[i], thread_count=n) for n in (1, -1)},
        }
        times = medians(sides, REQUESTS)
        theirs = min(times[1], times[-1])
        return [
            size,
            *map(milliseconds, (times["ours"], theirs)),
            f"{theirs / times['ours']:.1f}",
            milliseconds(times["frame"]),
        ]

    table = [compare(1), compare(ROWS)]
    print_table(["rows", "a list of dicts", "CatBoost", "times as fast", "a pandas frame"], table)
    requests = [rows[start : start + ROWS] for start in range(0, len(rows), ROWS)]

    def gain(requests: list[Any]) -> str:
        def on(threads: int) -> None:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda first: [*map(model.predict, requests[first::threads])], range(threads)))

        times = medians({"one": lambda _: on(1), "two": lambda _: on(2)}, calls=1, rounds=25)
        return f"{times['one'] / times['two']:.2f}"

    table = [("all different", gain(requests * 8)), ("one, repeated", gain(requests[:1] * 8 * REQUESTS))]
    print_table([f"requests of {ROWS} rows", "two threads over one"], table)


def as_a_command(folder: Path, release: str | None) -> None:
    def run(*words: Any, **environment: str) -> None:
        command = [sys.executable, "-m", "embedrock", *words]
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "pyc")}  # as if installed
        subprocess.run(command, env=os.environ | environment, cwd=folder, check=True, capture_output=True)

    sides: dict[str, Callable[[int], None]] = {"this": lambda _: run("predict", "model", "one.tsv")}
    if release:
        run("train", "train.tsv", "--epochs", "1", "--out", "old", PYTHONPATH=release)
        sides["0.1.0"] = lambda _: run("predict", "old", "one.tsv", PYTHONPATH=release)
    print_table(["release", "predict on 1 row"], [(name, f"{x:.2f} s") for name, x in medians(sides, 1, 15).items()])


@contextlib.contextmanager
def serving(*words: Any, **environment: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, options = [sys.executable, "-m", *words, "--port", str(port)], {"stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | environment, cwd=Path(__file__).parent, **options) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def over_http(folder: Path, rows: list[dict[str, Any]]) -> None:
    bodies = [json.dumps({"instances": rows[start : start + ROWS]}).encode() for start in range(0, len(rows), ROWS)]

    def client(port: int) -> list[float]:
        times, end = [], time.perf_counter() + SECONDS
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            while (start := time.perf_counter()) < end:
                connection.request("POST", PATH, bodies[len(times) % REQUESTS])
                assert connection.getresponse().read().count(b",") == ROWS - 1
                times.append(time.perf_counter() - start)
        return times

    peer, table = ["uvicorn", "scoring:peer_app", "--factory", "--no-access-log", "--http", "h11"], []
    with serving("embedrock", "serve", folder / "model") as ours, serving(*peer, PEER=str(folder / "peer")) as theirs:
        for clients in 1, 4:
            times: dict[int, list[float]] = {ours: [], theirs: []}
            for port in [ours, theirs] * ROUNDS:
                with ThreadPoolExecutor(clients) as pool:
                    times[port] += np.concatenate([*pool.map(client, [port] * clients)]).tolist()
            for name, own in zip(("Embedrock", "CatBoost"), times.values(), strict=True):
                rates = f"{len(own) / SECONDS / ROUNDS:,.0f}", f"{len(own) / len(times[theirs]):.1f}"
                table.append([clients, name, *rates, *map(milliseconds, np.percentile(own, [50, 99]))])
    print_table(["connections", "model", "requests a second", "times CatBoost's", "median", "99th percentile"], table)


def main(kept: str | None = None, release: str | None = None) -> None:
    warnings.simplefilter("ignore")
    with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as name:
        (folder := Path(name).resolve()).mkdir(exist_ok=True)
        if not (folder / "peer").exists():
            train(folder)
        frame = read(folder / "test.tsv")[NAMES].astype(dict.fromkeys(CRITEO_NUMBERS, "Int64"))
        rows = json.loads(frame.to_json(orient="records"))
        in_python(folder, rows)
        as_a_command(folder, release)
        over_http(folder, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
