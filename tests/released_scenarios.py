"""What a release's users stored, and what they do with it next. `released/README.md` says how this is used."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import torch
from ranks import mixed_batch, mixed_features, mixed_gradient

import embedrock as er
import embedrock.torch

ADAM = er.optimizers.Adam(learning_rate=er.DynamicLearningRate(tag=0), bias_correction=True)
TPU_CONFIG = Path(__file__).with_name("vectors") / "tpu_config" / "config.pbtxt"
KEYS = er.DynamicKeys(min_count=2, evict="lfu")

SETTINGS = {
    "dim": 4,
    "table_dtype": "float32",
    "layers": [8, 4],
    "cross_layers": 2,
    "dropout": 0.1,
    "batch_norm": False,
    "l2": 0.001,
    "optimizer": "Adagrad",
    "learning_rate": 0.002,
    "table_rate": 0.05,
    "linear_rate": 0.3,
    "batch_size": 64,
    "patience": 3,
    "epochs": 2,
    "seed": 5,
    "min_count": 2,
    "label": "label",
    "numeric": ["price"],
    "categorical": ["user_id"],
    "multi": {"tags": "|"},
    "ignore": ["note"],
}
RUNS = {
    **{model: SETTINGS | {"model": model} for model in ("lr", "fm", "deepfm", "dlrm", "dcnv2")},
    "regression": SETTINGS | {"model": "deepfm", "label": "spend", "ignore": ["label", "note"], "optimizer": "Adam"},
    "positive": SETTINGS | {"model": "fm", "positive": "0", "optimizer": "FTRL"},
}


def plain_features():
    return mixed_features(ADAM)


def keyed_features():
    table = er.TableConfig("users", vocabulary_size=14, dim=4, optimizer=ADAM, keys=KEYS)
    halves = dataclasses.replace(table, name="halves", keys=None, vocabulary_size=30, dtype="bfloat16")
    return {"user": er.FeatureConfig(table), "half": er.FeatureConfig(halves)}


ENGINES = {
    "plain": lambda: er.Embedding(plain_features(), seed=3),
    "keys": lambda: er.Embedding(keyed_features(), seed=3),
    "tpu": lambda: er.Embedding.from_tpu_config(TPU_CONFIG, seed=3),
}
MODULES = {"plain": plain_features, "keys": keyed_features}


def batch_for(features, seed):
    if "history" in features:
        return mixed_batch(seed, 12)
    random = np.random.default_rng(seed)
    ids = {name: random.integers(min(30, f.table.vocabulary_size), size=12) for name, f in features.items()}
    return ids | ({"user": [f"user {id}" for id in random.integers(30, size=12)]} if "user" in features else {})


def gradient_like(activations, seed):
    return np.resize(mixed_gradient(seed, 12), activations.shape)


def step_engine(engine, seed):
    batch, rates = batch_for(engine.features, seed), [0.1 / (seed + 1)] * engine.num_learning_rate_tags
    engine.apply_gradients(batch, gradient_like(engine.lookup(batch).array, seed), learning_rates=rates)


def step_module(tables, sparse, seed):
    activations = tables(batch_for(tables.features, seed)).array
    activations.backward(torch.from_numpy(gradient_like(activations, seed)))
    sparse.step()
    sparse.zero_grad()


def state_of(tables):
    """The rows, slots and counters of an engine or a module, as arrays under flat names."""
    names = {feature.table.name for feature in tables.features.values()}
    arrays = {f"{name}/{key}": np.asarray(x) for name in names for key, x in tables.retrieve(name).items()}
    return arrays | {"counters": np.array(json.dumps([tables.dropped_ids, tables.key_counts], sort_keys=True))}


def new_module(kind, seed):
    tables = embedrock.torch.Embedding(MODULES[kind](), seed=seed)
    return tables, tables.optimizer(learning_rates=[0.1])


def encoding_of(file, folder):
    """The columns' kinds, and the checksum of all encoded rows that `--resume` compares."""
    results = er.train(file, valid=file, model="lr", epochs=1, min_count=2, out=folder).results
    fingerprint = json.loads((folder / "manifest.json").read_text())["sections"]["training"]["fingerprint"]
    return {"kinds": {column["name"]: column["kind"] for column in results["columns"]}, "fingerprint": fingerprint}
