"""A run's results in words, for the terminal and for the report alike."""

from collections.abc import Mapping
from typing import Any

from embedrock.models.settings import flag

METRIC_NAMES = {"auc": "AUC", "logloss": "logloss", "rmse": "RMSE"}
COLUMN_HEADINGS = ("column", "type", "why", "table rows", "missing", "rare", "commonest values")
NUMERIC_HEADINGS = ("table rows", "missing", "rare")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot move a cursor or reverse a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show_metric(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if 0.01 <= value < 1e6 else f"{value:.4g}"


def show_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{title} {show_metric(metrics[name])}" for name, title in METRIC_NAMES.items() if name in metrics)


def _show_share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def show_column(column: Mapping[str, Any]) -> list[str]:
    """The cells under `COLUMN_HEADINGS`."""
    used = column["kind"] != "ignored"
    cells = [
        column["name"],
        column["kind"],
        column["reason"],
        f"{column['table_rows']:,}" if used else "",
        _show_share(column["missing"]),
        _show_share(column["rare"]) if used and column["kind"] != "number" else "",
        ", ".join(column["commonest"]),
    ]
    return [printable(cell) for cell in cells]


def show_settings(settings: Mapping[str, Any]) -> str:
    """The flags that would repeat a run."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words += [flag(name)] * value
        else:
            words += [flag(name), (",".join(map(str, value)) or "''") if isinstance(value, list) else str(value)]
    return " ".join(words)
