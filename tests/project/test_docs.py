"""The manual is true: its examples run, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from embedrock.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_the_readers_log(path):
    rows = [f"{int(user % 3 == item % 3)},u{user},i{item}" for user in range(40) for item in range(30)]
    path.write_text("\n".join(["click,user,item", *rows]))


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x) and x != TUTORIAL], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_from_top_to_bottom(page, tmp_path):
    if page.stem in ("tensorflow", "keras", "jax"):
        pytest.importorskip(page.stem)
    write_the_readers_log(tmp_path / "clicks.csv")
    (tmp_path / "page.py").write_text("\n".join(examples(page)))
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.skipif(not shutil.which("curl"), reason="the tutorial sends its requests with curl")
def test_the_tutorial_runs_and_its_server_picks_up_the_next_model(tmp_path):
    command = [sys.executable, ROOT / "docs" / "tools" / "run_tutorial.py", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert '{"predictions": [0.' in run.stdout
    assert re.findall(r'"version": ?"(\d)"', run.stdout) == ["1", "2"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_manual_names_every_flag():
    named = {flag for page in ROOT.glob("docs/*.md") for flag in re.findall(r"--[\w-]+", page.read_text())}
    options = [x for command in typer.main.get_command(app).commands.values() for x in command.params]
    assert [
        x.opts for x in options if x.param_type_name == "option" and named.isdisjoint(x.opts + x.secondary_opts)
    ] == []
