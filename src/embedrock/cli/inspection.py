"""Describes a checkpoint for `embedrock inspect`, from its manifest and without building its tables."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from embedrock import checkpoint
from embedrock.cli.terminal import console, print_columns, print_results, say, table
from embedrock.data.messages import plural
from embedrock.embedding.formats import checkpoints
from embedrock.models.folder import find_checkpoint
from embedrock.models.listener import Listener
from embedrock.models.stored import RUN_SECTION, SECTION, read_section
from embedrock.report.text import show_settings

_HEADINGS = ("table", "rows", "dim", "combiner", "optimizer", "steps", "size", "features")


def describe_checkpoint(folder: str, listener: Listener) -> dict[str, Any]:
    with checkpoint.reading(find_checkpoint(folder, listener.warn)) as reader:
        reader.verify()
        description: dict[str, Any] = {
            "path": str(reader.path),
            "bytes": sum(array.nbytes for array in reader.arrays.values()),
            "tables": _describe_tables(reader) if checkpoints.SECTION in reader.sections else [],
            "model": None,
        }
        if SECTION in reader.sections:
            results = reader.section(RUN_SECTION).get("results")
            description["model"] = {"settings": read_section(reader)["settings"], "results": results}
        return description


def _describe_tables(reader: checkpoint.Reader) -> list[dict[str, Any]]:
    section = reader.section(checkpoints.SECTION)
    tables = {}
    for entry in section["tables"]:
        config = entry["config"]
        optimizer = config["optimizer"] or {}
        tables[config["name"]] = {
            **{key: config[key] for key in ("name", "vocabulary_size", "dim", "combiner")},
            "optimizer": optimizer.get("class", optimizer.get("custom_class")),
            "steps": entry["step_count"],
            "bytes": 0,
            "features": [],
        }
    for feature in section["features"]:
        tables[feature["table"]]["features"].append(feature["name"])
    for name, array in reader.arrays.items():
        if name.startswith("tables/"):
            tables[name.removeprefix("tables/").rpartition("/")[0]]["bytes"] += array.nbytes
    return list(tables.values())


def print_checkpoint(description: Mapping[str, Any]) -> None:
    out, tables = console(), description["tables"]
    say(f"{description['path']}: {plural(len(tables), 'table')}, {decimal(description['bytes'])}, all checksums match")
    out.print(table(_HEADINGS, map(_show_table, tables), numeric=("rows", "dim", "steps", "size")))
    if model := description["model"]:
        say("")
        if model["results"]:
            print_columns(model["results"], model["results"]["columns"])
            say("")
            print_results(model["results"])
        say(show_settings(model["settings"]))


def _show_table(entry: Mapping[str, Any]) -> list[str]:
    return [
        entry["name"],
        f"{entry['vocabulary_size']:,}",
        str(entry["dim"]),
        entry["combiner"],
        entry["optimizer"] or "frozen",
        f"{entry['steps']:,}",
        decimal(entry["bytes"]),
        ", ".join(entry["features"]),
    ]
