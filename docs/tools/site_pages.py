"""MkDocs hooks that add files from outside docs/ to the site, so that the same links work there and in a checkout."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LINK_TARGET = re.compile(r"(?<=\]\()[^)#]+")


def on_files(files: Files, config: Any) -> Files:
    pages = {name: (ROOT / source).read_text(encoding="utf-8") for source, name in ROOT_PAGES.items()}
    pages["LICENSE.txt"] = (ROOT / "LICENSE").read_text(encoding="utf-8")
    for example in ROOT.glob("examples/*.py"):
        code = example.read_text(encoding="utf-8")
        pages[f"examples/{example.stem}.md"] = f"# examples/{example.name}\n\n```python\n{code}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = LINK_TARGET.sub(lambda link: site_path(link[0]), markdown)
    # In a table, GitHub needs a pipe inside backticks to be escaped, and MkDocs would show the backslash.
    return re.sub(r"(?m)^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown)


def site_path(target: str) -> str:
    target = target.removeprefix("../").removeprefix("docs/")
    if target.startswith("examples/"):
        return target.removesuffix(".py") + ".md"
    return (ROOT_PAGES | {"LICENSE": "LICENSE.txt"}).get(target, target)
