"""Writes one self-contained HTML page about a run. It is built as a tree, so text from a file cannot become markup."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

from embedrock.models.metrics import RATIO, TITLES, Scored
from embedrock.report import text
from embedrock.report.plots import draw_charts
from embedrock.report.text import printable, show_metric, show_split

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1180px; margin: 2rem auto; padding: 0 1.5rem }
h1 { font-size: 1.6rem; margin: 0 } h2 { font-size: 1.1rem; margin: 1.8rem 0 .5rem }
h1, p, li { overflow-wrap: anywhere } p, dt, th { color: #5a6573 } p { margin: .3rem 0 }
dl { display: flex; flex-wrap: wrap; gap: .7rem; margin: 1.2rem 0 }
dl div { flex: 1 1 8rem; padding: .6rem .9rem; background: #f2f5f9; border-radius: 8px }
dt { font-size: .85rem } dd { margin: 0; font-size: 1.45rem; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(250px, 1fr)); gap: 1rem }
figure { margin: 0; max-width: 420px } figcaption { font-weight: 600; font-size: .92rem } img { width: 100% }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: .92rem }
th, td { text-align: left; padding: .28rem .7rem; border-bottom: 1px solid #e3e7ec }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
td { max-width: 22rem; overflow-wrap: break-word } th, td:nth-child(2) { white-space: nowrap }
@media (max-width: 50rem) {  /* a row becomes a card */
  thead, td:empty { display: none } table, tbody { display: block }
  tr { display: flex; flex-wrap: wrap; gap: .1rem 1rem; padding: .5rem 0; border-bottom: 1px solid #e3e7ec }
  td { padding: 0; border: 0; max-width: 100% } td:first-child, td:last-child { width: 100% }
  td:first-child { font-weight: 600 } td + td::before { content: attr(data-heading) ": "; color: #5a6573 }
}
"""


def render_report(results: Mapping[str, Any], scored: Scored) -> str:
    """Return the page. `scored` holds the test rows if the run had any, and otherwise the validation rows."""
    split = "test" if results["test"] else "valid"
    title = f"{results['model']} predicting {printable(', '.join(label['name'] for label in text.labels_of(results)))}"
    charts = draw_charts(results, scored, {"test": "test", "valid": "validation"}[split])
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"Embedrock: {title}"),
        _tag("style", _STYLE),
    )
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", _summary(results)),
        _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", value)) for name, value in _headlines(results, split))),
        _tag("div", *map(_chart, charts, charts.values()), **{"class": "charts"}),
        *_diagnostics(results, split),
        _tag("h2", "Columns"),
        _table(text.COLUMN_HEADINGS, map(text.show_column, results["columns"])),
        *_warnings(results["warnings"]),
        _tag("h2", "Settings"),
        _tag("code", text.show_settings(results["settings"])),
    )
    return "<!doctype html>\n" + tostring(_tag("html", head, body, lang="en"), "unicode", method="html")


def _tag(name: str, /, *children: Element | str, **attributes: str) -> Element:
    element = Element(name, attributes)
    element.text = "".join(child for child in children if isinstance(child, str))
    element.extend([child for child in children if isinstance(child, Element)])
    return element


def _summary(results: Mapping[str, Any]) -> str:
    verbs = {"train": "Trained", "valid": "Validated", "test": "Tested"}
    files, rows = results["files"], results["rows"]
    sentences = [f"{verbs[split]} on {show_split(files[split], rows[split])}." for split in verbs if rows[split]]
    return " ".join([*sentences, text.REFITTED] if results["settings"]["refit"] else sentences)


def _diagnostics(results: Mapping[str, Any], split: str) -> list[Element]:
    """Compare the metrics of some rows, labels and models, and list the columns by importance."""
    found, own = results["diagnostics"], results[split]
    names = [name for name in own if name in TITLES]
    lines = {"all rows": own, f"rows with an unseen or rare value: {found['unseen']['rows']:,}": found["unseen"]}
    if found["previous"]:
        lines["all rows, by the model that was continued"] = found["previous"]
    lines |= {f"label {printable(name)}": each for name, each in own.get("labels", {}).items()}
    rows = ([title, *(show_metric(x[name]) if name in x else "" for name in names)] for title, x in lines.items())
    heading = f"The {'test' if split == 'test' else 'validation'} rows"
    elements = [_tag("h2", heading), _table(["measured on", *map(TITLES.__getitem__, names)], rows)]
    if found["importance"]:
        added = ([printable(name), f"{loss:+.4g}"] for name, loss in found["importance"].items())
        elements += _tag("h2", "Importance"), _table(["column", "loss added by shuffling it"], added)
    return elements


def _headlines(results: Mapping[str, Any], split: str) -> list[tuple[str, str]]:
    metrics = [(f"{split} {TITLES[name]}", show_metric(x)) for name, x in results[split].items() if name in TITLES]
    if ratios := results["diagnostics"]["calibration"]:
        metrics.append((RATIO.title, show_metric(ratios[RATIO.name])))
    return [
        *metrics,
        ("epoch kept", f"{results['best_epoch']} of {results['epochs']}"),
        ("parameters", f"{results['parameters']:,}"),
        ("examples a second", f"{results['examples_per_second']:,.0f}"),
    ]


def _chart(title: str, svg: bytes) -> Element:
    source = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    return _tag("figure", _tag("figcaption", title), _tag("img", src=source, alt=title))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    styles = [{"data-heading": x} | ({"class": "number"} if x in text.NUMERIC_HEADINGS else {}) for x in headings]

    def row(name: str, cells: Sequence[str]) -> Element:
        return _tag("tr", *(_tag(name, cell, **style) for cell, style in zip(cells, styles, strict=True)))

    table = _tag("table", _tag("thead", row("th", headings)), _tag("tbody", *(row("td", cells) for cells in rows)))
    return _tag("div", table, **{"class": "scroll"})


def _warnings(messages: Sequence[str]) -> list[Element]:
    items = [_tag("li", printable(message)) for message in messages]
    return [_tag("h2", "Warnings"), _tag("ul", *items)] if items else []
