"""Draws the ratios of `steps.py`."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure


def draw(ratios: Mapping[str, Sequence[float]], workloads: Sequence[str], path: str) -> None:
    """A panel for each workload, with a bar for each row of `ratios`."""
    figure = Figure(figsize=(10, 2.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for panel, workload, values in zip(panels, workloads, zip(*ratios.values(), strict=True), strict=True):
        panel.bar_label(panel.barh(list(ratios), values, color="#2f6f9f"), fmt="%.1f", padding=3)
        panel.axvline(1, color="#d9822b", linewidth=1.2)
        panel.set(title=workload, xticks=[], xlim=(0, 1.2 * max(values)))
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Times the speed of the peer named in brackets, which is the orange line", fontsize=10)
    figure.savefig(path)
