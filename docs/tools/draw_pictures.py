"""Makes the tutorial's pictures from a real run of it: `python docs/tools/draw_pictures.py`.

It needs chromium on PATH, and Matplotlib from the `benchmark` extra.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image, ImageChops

DOCS = Path(__file__).parents[1]
CHROMIUM = "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
CHROMIUM += " --disable-component-update --disable-sync --hide-scrollbars --window-size=1100,2000"


def shrink(path: Path) -> None:
    """Cut off the blank bottom of a picture, and store it with a palette."""
    image = Image.open(path).convert("RGB")
    bottom = ImageChops.difference(image, Image.new("RGB", image.size, "white")).getbbox()[3]
    image = image.crop((0, 0, image.width, min(image.height, bottom + 24)))
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)


def photograph(page: Path, path: Path, profile: Path) -> None:
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    options = [f"--user-data-dir={profile}", f"--screenshot={path}", *as_root]
    subprocess.run([*CHROMIUM.split(), *options, page.as_uri()], check=True, capture_output=True)
    shrink(path)


def plot_days(output: str, path: Path) -> None:
    days, first, updated = np.array(re.findall(r"day (\d): first model (\S+), updated model (\S+)", output), float).T
    figure, axes = plt.subplots(figsize=(6.4, 3), layout="constrained")
    axes.plot(days, updated, "o-", color="#1f5fbf", label="updated every day")
    axes.plot(days, first, "o-", color="#d9731a", label="trained once, on days 1 to 3")
    axes.set(xlabel="day", ylabel="test AUC", xticks=days)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
    shrink(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([sys.executable, DOCS / "tools/run_tutorial.py", folder], text=True)
        photograph(Path(folder, "first-model/report.html"), DOCS / "report.png", Path(folder, "browser"))
    plot_days(printed, DOCS / "daily.png")
