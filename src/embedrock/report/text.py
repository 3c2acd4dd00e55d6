"""Puts a run's results in words, for the terminal and for the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from embedrock.data.messages import plural
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.metrics import TITLES
from embedrock.models.settings import AVERAGED
from embedrock.options import flag, show_option

COLUMN_HEADINGS = ("column", "type", "why", "table rows", "missing", "rare", "commonest values")
NUMERIC_HEADINGS = ("table rows", "missing", "rare")
REFITTED = "The model was then trained again with the validation rows. Their metrics are from before this refit."
_MOST_FILES = 6  # that are named for one split


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot move a cursor or reverse a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show_metric(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if value == 0 or 0.01 <= value < 1e6 else f"{value:.4g}"


def show_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{TITLES[name]} {show_metric(value)}" for name, value in metrics.items() if name in TITLES)


def show_labels(metrics: Mapping[str, Any]) -> list[str]:
    """Return a line for each of several labels."""
    return [f"  {name}: {show_metrics(own)}" for name, own in metrics.get("labels", {}).items()]


def show_epoch(record: Mapping[str, Any]) -> str:
    return f"epoch {record['epoch']:2}  train {show_metrics(record['train'])}  valid {show_metrics(record['valid'])}"


def labels_of(results: Mapping[str, Any]) -> list[Any]:
    return list(results.get("labels", [results["label"]]))


def show_split(files: Sequence[str], rows: int) -> str:
    """Say where the rows of one split came from. Without files, they are the tenth that is held out."""
    if not files:
        return f"{plural(rows, 'row')} held out from training"
    more = f" and {len(files) - _MOST_FILES:,} more" if len(files) > _MOST_FILES else ""
    return printable(f"{plural(rows, 'row')} of {', '.join(files[:_MOST_FILES])}{more}")


def _show_share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def show_column(column: Mapping[str, Any]) -> list[str]:
    """Return a column's cells, in the order of `COLUMN_HEADINGS`."""
    used = column["kind"] not in ("ignored", "time", "weight")
    cells = [
        column["name"],
        column["kind"],
        column["reason"],
        f"{column['table_rows']:,}" if used else "",
        _show_share(column["missing"]) if used or column["missing"] else "",
        _show_share(column["rare"]) if used and column["kind"] not in ("number", "hour", "weekday", "vector") else "",
        ", ".join(column["commonest"]),
    ]
    return [printable(cell) for cell in cells]


def show_settings(settings: Mapping[str, Any]) -> str:
    """Write the flags that give these settings, without those that their model ignores."""
    idle, words = ARCHITECTURES[settings["model"]].idle_settings, []
    for name, value in settings.items():
        if name == "label_counts":  # the one switch that is on unless it is given
            if not value and name not in idle and settings["recipe"] == AVERAGED:
                words.append("--no-label-counts")
        elif name not in idle and value is not False and value is not None:
            words += [flag(name)] if value is True else [flag(name), show_option(value)]
    return " ".join(words)
