import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from click_logs import make_rows, write

import embedrock as er
from embedrock.models.metrics import Scored
from embedrock.report.plots import draw_charts

HOSTILE = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("label", "charts"), [("label", ["Loss", "Validation", "ROC", "Calibration"]), ("user_id", ["Loss", "Calibration"])]
)
def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path, label, charts):
    rows = [row | {HOSTILE: '"><img src=x>\x1b[2J'} for row in make_rows()]
    er.train(write(tmp_path / "<b>.csv", rows), out=tmp_path / "model", label=label, model="lr", epochs=2)
    page = Page(tmp_path / "model" / "report.html")

    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    assert {HOSTILE, '"><img src=x>\\x1b[2J', "price", "city", "tags"} <= set(page.texts)
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert [image["alt"].split()[0] for image in images] == charts
    for image in images:
        svg = base64.b64decode(image["src"].removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(svg).tag.endswith("svg")


@pytest.mark.parametrize(
    "values", [[0, 0], [0.5], [0.3, 0.1 + 0.2], [1.7e9, 1.7e9 + 180], [-3e30, 1e30], [1e-30, 4e-30], range(1000)]
)
def test_charts_stay_in_the_picture_and_tell_their_ticks_apart(values):
    history = [{"train": {"rmse": value}, "valid": {"rmse": value}} for value in values]
    results = {"history": history, "valid": {}, "test": None, "best_epoch": 1, "label": {"task": "regression"}}
    for chart in draw_charts(results, Scored(*[np.array(values, float)] * 2), "test").values():
        svg = ElementTree.fromstring(chart)
        points = [point.split(",") for line in svg.iterfind("{*}polyline") for point in line.get("points").split()]
        assert all(0 <= float(x) <= 290 and 0 <= float(y) <= 240 for x, y in points)
        ticks = [float(text.text) for text in svg.iterfind("{*}text[@text-anchor='end']")]
        assert len(ticks) >= 2
        assert ticks == sorted(set(ticks))
