"""`embedrock serve`, as a process on loopback."""

import base64
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import event_logs
import pandas as pd
import pytest
import timed_logs
from all_kinds import as_json, make_rows, train
from prometheus_client.parser import text_string_to_metric_families

import embedrock as er

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = as_json(make_rows(50, seed=1, users=50))
PREDICT = "/v1/models/model:predict"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Server(contextlib.AbstractContextManager):
    def __init__(self, folder, scratch, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log = scratch / "server.log"
        command = [sys.executable, "-m", "embedrock", "serve", folder, "--port", str(self.port), *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | {"TMPDIR": str(scratch)})

    def __enter__(self):
        until(lambda: self.process.poll() is not None or self.listens())
        assert self.process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None):
        with self.connect() as connection:
            connection.request(
                "GET" if body is None else "POST", path, json.dumps(body) if type(body) is dict else body
            )
            response = connection.getresponse()
            return response.status, (bytes.decode if path == "/metrics" else json.loads)(response.read())

    def predict(self, rows=ROWS):
        status, answer = self.ask(PREDICT, {"instances": rows})
        assert status == 200, answer
        return answer["predictions"]

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}

    def workers(self):
        return [Path("/proc", pid) for pid in re.findall(r"Started server process \[(\d+)", self.log.read_text())]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two folders, each with its predictions. The second is an export of another shape, with one column less."""
    root = tmp_path_factory.mktemp("models")
    train(out=root / "a", keep_values=True)
    train(model="dcnv2", ignore=["spend", "age"]).export(root / "b")
    return {root / name: er.Model.load(root / name).predict(ROWS).tolist() for name in "ab"}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with Server(next(iter(models)), tmp_path_factory.mktemp("server")) as running:
        yield running


def test_rows_and_columns_get_the_models_predictions(server, models):
    expected, columns = next(iter(models.values())), {name: [row[name] for row in ROWS] for name in ROWS[0]}
    assert server.predict() == expected
    assert server.predict(ROWS * 200) == expected * 200
    assert server.predict([{name.upper(): x for name, x in row.items() if x is not None} for row in ROWS]) == expected
    body = {"inputs": columns, "signature_name": "serving_default"}
    assert server.ask("/v1/models/model/versions/1:predict", body) == (200, {"outputs": expected})


def test_the_protocols_bytes_and_nan(server):
    row = ROWS[0] | {"city": {"b64": base64.b64encode("東京".encode()).decode()}, "price": float("nan")}
    assert server.predict([row]) == server.predict([row | {"city": "東京", "price": None}])


def test_status_and_metadata(server):
    status = server.ask("/v1/models/model")[1]
    assert (status["ready"], status["model_version_status"][0]["state"]) == (True, "AVAILABLE")
    signature = server.ask("/v1/models/model/metadata")[1]["metadata"]["signature_def"]["signature_def"]
    types = {name: x["dtype"] for name, x in signature["serving_default"]["inputs"].items()}
    assert types.keys() == ROWS[0].keys() - {"label", "spend"}
    assert (types["price"], types["user_id"]) == ("DT_DOUBLE", "DT_STRING")
    assert "running on http://127.0.0.1:" in server.log.read_text()


BAD = {
    "not JSON": (b"{", 400, "JSON"),
    "not UTF-8": (b'{"instances": [{"city": "\xff"}]}', 400, "JSON"),
    "half a character": ({"instances": [ROWS[0] | {"city": "\ud800"}]}, 400, "JSON"),
    "deep": (b"[" * 100_000, 400, "recursion limit"),
    "a list": (b"[]", 400, "either"),
    "both": ({"instances": ROWS, "inputs": {}}, 400, "either"),
    "no rows": ({"instances": []}, 400, "no rows"),
    "paths": ({"instances": [__file__]}, 400, "list of objects"),
    "a path": ({"inputs": __file__}, 400, "object of lists"),
    "empty rows": ({"instances": [{}]}, 400, "no columns"),
    "a column": ({"instances": [{k: x for k, x in ROWS[0].items() if k != "city"}]}, 400, "no column 'city'"),
    "lengths": ({"inputs": {name: [x] for name, x in ROWS[0].items()} | {"age": [1, 2]}}, 400, "has 2 values"),
    "a matrix": ({"instances": [ROWS[0] | {"tags": [[["t1"]]]}]}, 400, "cannot use column 'tags'"),
    "bytes": ({"instances": [ROWS[0] | {"city": {"b64": "!"}}]}, 400, "base64"),
    "a date": ({"instances": [ROWS[0] | {"day": "02/03/2024"}]}, 400, "Write it as 2024-03-31"),
    "spellings": ({"instances": [{"age" + " " * i: 1 for i in range(200)}]}, 400, "200 keys could be the column"),
    "signature": ({"instances": ROWS, "signature_name": "other"}, 400, "signature"),
    "rows": ({"instances": [{}] * 10_001}, 413, "10,000"),
    "size": (b" " * (8 << 20) + b"{}", 413, "8,388,608"),
    "size in chunks": ([b" " * (1 << 20)] * 9, 413, "8,388,608"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_is_refused_and_affects_no_other(server, models, name):
    body, status, cause = BAD[name]
    found, answer = server.ask(PREDICT, body)
    assert found == status
    assert cause in answer["error"]
    assert server.predict() == next(iter(models.values()))


def test_endless_accents_are_a_value_and_endless_headers_are_refused(server):
    marks = "a" + "\u0315" * 300_000 + "\u0316" * 300_000  # which would take many minutes to put in order
    assert server.predict([ROWS[0] | {"city": marks}]) == server.predict([ROWS[0] | {"city": "new"}])
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert client.recv(12) == b"HTTP/1.1 400"


@pytest.mark.slow
def test_workers_stop_when_the_first_process_is_killed(models, tmp_path):
    with Server(next(iter(models)), tmp_path, "--workers", "2") as server:
        server.process.kill()
        until(lambda: not server.listens())


def test_unknown_paths_and_methods(server):
    asked = ["/v1/models/other", "/v1/models/model/versions/9", "/nothing", "/v1/models/model/metadata", PREDICT]
    answers = [server.ask(path, b"{}" if "metadata" in path else None) for path in asked]
    assert [(status, *answer) for status, answer in answers] == [(404, "error")] * 3 + [(405, "error")] * 2


def test_metrics(server):
    before = server.metrics()
    server.predict([ROWS[0] | {"item_id": item, "price": "dear"} for item in ("i1", "new", "newer", None)])
    server.ask(PREDICT, b"")
    after = server.metrics()
    changes = {
        ("embedrock_rows_total",): 4,
        ("embedrock_request_seconds_count",): 1,
        ("embedrock_errors_total", "400"): 1,
        ("embedrock_unseen_values_total", "item_id"): 2,
        ("embedrock_values_total", "item_id"): 3,
        ("embedrock_missing_total", "price"): 4,
    }
    assert {key: after[key] - before.get(key, 0) for key in changes} == changes
    unseen, values = (after[f"embedrock_{name}_total", "item_id"] for name in ("unseen_values", "values"))
    assert after["embedrock_unseen_share", "item_id"] == unseen / values
    assert "column 'price' has 'dear', which is not a number" in server.log.read_text()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_models_are_replaced_under_load(models, tmp_path, workers):
    (first, second), live, stop = models, tmp_path / "live", threading.Event()

    def load():
        answers = 0
        while not stop.is_set() and answers < 50_000:
            assert server.predict() in models.values()
            answers += 1
        return answers

    def switch(folder):
        shutil.copytree(folder, live, dirs_exist_ok=True, copy_function=shutil.copyfile)  # in place, as `cp` does
        until(lambda: all(server.predict() == models[folder] for _ in range(20)))

    def kilobytes():
        statuses = [(worker / "status").read_text() for worker in server.workers()]
        return sum(int(re.search(r"RssAnon:\s*(\d+)", status)[1]) for status in statuses)

    def mapped():
        return [set(re.findall(r"\S+safetensors", (worker / "maps").read_text())) for worker in server.workers()]

    shutil.copytree(first, live)
    with Server(live, tmp_path, "--workers", str(workers)) as server, ThreadPoolExecutor(2) as pool:
        until(lambda: len(server.workers()) == workers)
        clients, memory = [pool.submit(load) for _ in range(2)], []
        try:
            for _ in range(6):
                switch(second)
                switch(first)
                memory.append(kilobytes())
            switch(first)
            for file in shutil.copytree(second, tmp_path / "damaged").glob("*.safetensors"):
                file.write_bytes(bytes(file.stat().st_size))
            shutil.copytree(tmp_path / "damaged", live, dirs_exist_ok=True)
            until(lambda: "fail their checksum" in server.log.read_text())
            shutil.rmtree(live)
            until(lambda: "no such folder" in server.log.read_text())
            assert server.predict() == models[first]
            switch(second)
        finally:
            stop.set()
        assert min(client.result() for client in clients) > 100
        assert memory[-1] - memory[1] < 4000 * workers
        until(lambda: [len(set.union(*mapped())), *map(len, mapped())] == [1] * (1 + workers))
        assert server.metrics()["embedrock_model_version",] == 14


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_finishes_a_request_in_flight_and_cleans_up(models, tmp_path, workers):
    (folder, expected), body = next(iter(models.items())), json.dumps({"instances": ROWS}).encode()
    with Server(folder, tmp_path, "--workers", str(workers), "--name", "ctr") as server, server.connect() as connection:
        connection.request("POST", "/v1/models/ctr:predict", body[:9], {"Content-Length": len(body)})
        assert server.ask("/v1/models/ctr")[0] == 200
        server.process.send_signal(signal.SIGTERM)
        until(lambda: "Waiting for connections to close" in server.log.read_text())
        connection.send(body[9:])
        assert json.load(connection.getresponse()) == {"predictions": expected}
        assert server.process.wait(60) == 0
    assert list(tmp_path.iterdir()) == [server.log]


def test_a_time_and_several_labels(tmp_path):
    log, labels = timed_logs.make_log(900), ["click", "spend"]
    model = timed_logs.train(log, labels=labels, ignore=["w", "share"], time="when", out=tmp_path / "run", epochs=1)
    rows = log[["when", "price", "user", "item"]][:3]
    expected = pd.DataFrame(model.predict(rows, decimal="."), columns=labels)
    with Server(tmp_path / "run", tmp_path) as server:
        assert server.predict(rows.to_dict("records")) == expected.to_dict("records")
        assert server.ask(PREDICT, {"inputs": rows.to_dict("list")})[1] == {"outputs": expected.to_dict("list")}


def test_a_two_tower_model(tmp_path):
    log = event_logs.events(40)[["user", "history", "item"]]
    model = er.train(log, model="two-tower", item="item", sequence={"history": "item"}, epochs=1, out=tmp_path / "run")
    queries = log[["user", "history"]][:2]
    items, scores = (x.tolist() for x in model.recommend(queries, top=3))
    with Server(tmp_path / "run", tmp_path, "--top", "3") as server:
        assert server.predict(queries.to_dict("records"))[1] == {"items": items[1], "scores": scores[1]}
        assert server.ask(PREDICT, {"inputs": queries.to_dict("list")})[1]["outputs"] == {
            "items": items,
            "scores": scores,
        }


def test_a_folder_without_a_model_is_refused(tmp_path):
    server = Server(tmp_path / "nothing", tmp_path)
    assert server.process.wait(60) == 2
    assert "no such folder" in server.log.read_text()
