"""Draws the report's charts as SVG. Their pictures hold no text from the user's files."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedrock.models import metrics
from embedrock.models.metrics import AUC, TITLES, Scored
from embedrock.report.text import printable

_MAIN, _SECOND, _GUIDE, _GRID = "#1f5fbf", "#d9731a", "#9aa3ad", "#e9ecef"
_RIGHT, _TOP, _BOTTOM = 278, 22, 200  # of the plotted area, in a picture of 290 by 240
_ROC_POINTS, _MOST_DOTS = 400, 40


def draw_charts(results: Mapping[str, Any], scored: Scored, split: str) -> dict[str, bytes]:
    """Return the charts by title. `scored` holds the rows of `split`."""
    (loss,) = results["history"][0]["train"]
    if results["label"]["task"] == "retrieval":
        charts = {"Loss by epoch": _by_epoch(results, loss, {"train": _SECOND})}
        return charts | {
            f"Validation {TITLES[x]} by epoch": _by_epoch(results, x, {"valid": _MAIN}) for x in results["valid"]
        }
    charts = {"Loss by epoch": _by_epoch(results, loss, {"train": _SECOND, "valid": _MAIN})}
    if results["valid"].get(AUC.name) is not None:
        charts["Validation AUC by epoch"] = _by_epoch(results, AUC.name, {"valid": _MAIN})
    if "labels" not in results:
        return charts | _of_one_label(scored, results["label"]["task"], f"on the {split} rows")
    for index, label in enumerate(results["labels"]):
        where = f"for {printable(label['name'])} on the {split} rows"
        charts |= _of_one_label(scored.of_label(index), label["task"], where)
    return charts


def _of_one_label(scored: Scored, task: str, where: str) -> dict[str, bytes]:
    scored = scored.counted()
    if not len(scored.labels):
        return {}
    charts = {}
    if task == "binary" and metrics.auc(scored) is not None:
        false, true = metrics.roc(scored)
        shown = np.linspace(0, len(false) - 1, _ROC_POINTS).astype(int)
        curves = [("", _GUIDE, [0, 1], [0, 1]), ("", _MAIN, false[shown] / false[-1], true[shown] / true[-1])]
        charts[f"ROC {where}"] = _chart("false positive rate", "true positive rate", curves)
    predicted, observed = metrics.calibration(scored)
    ends = [min(predicted.min(), observed.min()), max(predicted.max(), observed.max())]
    curves = [("", _GUIDE, ends, ends), ("", _MAIN, predicted, observed)]
    return charts | {f"Calibration {where}": _chart("mean prediction, by tenth", "mean label", curves)}


def _by_epoch(results: Mapping[str, Any], name: str, colours: Mapping[str, str]) -> bytes:
    values = {split: [record[split][name] for record in results["history"]] for split in colours}
    curves = [(split, colours[split], range(1, len(ys) + 1), ys) for split, ys in values.items()]
    kept = "kept", _GUIDE, [results["best_epoch"]] * 2, _axis([*values.values()])[0]
    return _chart("epoch", TITLES[name], curves, kept)


def _axis(series: list[Any], least_step: int = 0) -> tuple[list[float], dict[float, str]]:
    """Return the ends of an axis for these series, and the labels of about five round values between them."""
    low, high = float(min(map(min, series))), float(max(map(max, series)))
    is_flat = high - low <= 1e-12 * abs(high)
    margin = (abs(high) / 20 or 1) if is_flat else (high - low) / 20
    low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = max(least_step, next(unit * n for n in (1, 2, 5, 10, 20) if (high - low) / (unit * n) <= 6))
    last, first = (math.floor(math.log10(x)) for x in (step, max(-low, high)))  # the places of the digits that matter
    form = f".{max(-last, 0)}f" if last > -6 and first < 6 else f".{max(first - last, 0) + 1}g"
    return [low, high], {n * step: f"{n * step:{form}}" for n in range(math.ceil(low / step), int(high // step) + 1)}


def _chart(x_title: str, y_title: str, curves: list[Any], *marks: Any) -> bytes:
    """Draw curves, each a name for the legend, a colour, xs and ys. `marks` are curves that do not widen the axes."""
    x_ends, x_ticks = _axis([xs for _, _, xs, _ in curves], least_step=1 if x_title == "epoch" else 0)
    y_ends, y_ticks = _axis([ys for *_, ys in curves])
    left, parts = 24 + 7 * max(map(len, y_ticks.values())), []

    def line(colour: str, xs: Any, ys: Any, style: str = "") -> list[tuple[float, float]]:
        places = [*zip(np.interp(xs, x_ends, [left, _RIGHT]), np.interp(ys, y_ends, [_BOTTOM, _TOP]), strict=True)]
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" {style}/>')
        return places

    def text(words: str, x: float, y: float, anchor: str = "middle", style: str = "") -> None:
        parts.append(f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{words}</text>')

    every = 1 + max(map(len, x_ticks.values())) // 6  # long labels would overlap, so some ticks are skipped
    for tick, label in list(x_ticks.items())[::every]:
        x, _ = line(_GRID, [tick, tick], y_ends)[0]
        text(label, x, _BOTTOM + 15)
    for tick, label in y_ticks.items():
        _, y = line(_GRID, x_ends, [tick, tick])[0]
        text(label, left - 5, y + 4, "end")
    line(_GUIDE, [x_ends[0], *x_ends], [y_ends[1], y_ends[0], y_ends[0]])
    text(x_title, (left + _RIGHT) / 2, _BOTTOM + 33)
    text(y_title, -(_TOP + _BOTTOM) / 2, 11, style='transform="rotate(-90)"')
    for number, (name, colour, xs, ys) in enumerate([*curves, *marks]):
        dashes, symbol = (' stroke-dasharray="2 3"', "⋯") if colour == _GUIDE else ("", "●")
        places = line(colour, xs, ys, f'stroke-width="1.6"{dashes}')
        if colour != _GUIDE and len(places) <= _MOST_DOTS:
            parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.4" fill="{colour}"/>' for x, y in places]
        text(f"{symbol} {name}" if name else "", left + 58 * number, 14, "start", f'fill="{colour}"')
    style = 'font-family="system-ui, sans-serif" font-size="11" fill="#1c2430"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 290 240" {style}>{"".join(parts)}</svg>'.encode()
