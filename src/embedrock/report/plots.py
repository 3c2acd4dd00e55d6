"""Draws the report's charts as SVG. They hold no text from the user's files."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from embedrock.models import metrics
from embedrock.models.metrics import AUC, METRICS, Scored

_MAIN, _SECOND, _GUIDE = "#1f5fbf", "#d9731a", "#9aa3ad"
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GUIDE,
    "axes.grid": True,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
    "svg.hashsalt": "embedrock",
}
_ROC_POINTS = 400


def draw_charts(results: Mapping[str, Any], scored: Scored, split: str) -> dict[str, bytes]:
    """Return the charts by title. `scored` holds the rows of `split`."""
    with matplotlib.rc_context(_STYLE):
        (loss,) = results["history"][0]["train"]
        charts = {"Loss by epoch": _by_epoch(results, loss, {"train": _SECOND, "valid": _MAIN})}
        if results["valid"].get(AUC.name) is not None:
            charts["Validation AUC by epoch"] = _by_epoch(results, AUC.name, {"valid": _MAIN})
        if (results["test"] or results["valid"]).get(AUC.name) is not None:
            charts[f"ROC on the {split} rows"] = _roc(scored)
        charts[f"Calibration on the {split} rows"] = _calibration(scored)
        return {title: _to_svg(axes) for title, axes in charts.items()}


def _axes(x: str, y: str) -> Axes:
    return Figure(figsize=(3.6, 3), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def _by_epoch(results: Mapping[str, Any], name: str, curves: Mapping[str, str]) -> Axes:
    axes, history = _axes("epoch", METRICS[name].title), results["history"]
    for split, colour in curves.items():
        points = [(record["epoch"], record[split][name]) for record in history]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=3, color=colour, label=split)
    axes.axvline(results["best_epoch"], color=_GUIDE, linestyle=":", label="kept")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, nbins=6))
    axes.legend()
    return axes


def _roc(scored: Scored) -> Axes:
    false, true = metrics.roc(*scored)
    shown = np.unique(np.linspace(0, len(false) - 1, _ROC_POINTS).astype(int))
    axes = _axes("false positive rate", "true positive rate")
    axes.plot([0, 1], [0, 1], color=_GUIDE, linestyle=":")
    axes.plot(false[shown] / false[-1], true[shown] / true[-1], color=_MAIN)
    return axes


def _calibration(scored: Scored) -> Axes:
    predicted, observed = metrics.calibration(*scored)
    ends = [min(predicted.min(), observed.min()), max(predicted.max(), observed.max())]
    axes = _axes("mean prediction, by tenth", "mean label")
    axes.plot(ends, ends, color=_GUIDE, linestyle=":")
    axes.plot(predicted, observed, marker="o", markersize=4, color=_MAIN)
    return axes


def _to_svg(axes: Axes) -> bytes:
    file, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
