import pytest
from click_logs import write

from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.dataset.preparation import prepare
from embedrock.data.sources.options import FileOptions
from embedrock.data.sources.source import open_source


@pytest.fixture
def warned():
    return []


@pytest.fixture
def load(tmp_path, warned):
    """Save each content as a file, and prepare them all for training."""

    def load(*contents, decimal=None, seed=0, **choices):
        paths = [write(tmp_path / f"part{index}", content) for index, content in enumerate(contents)]
        files = open_source(paths, warn=warned.append, options=FileOptions(decimal=decimal))
        return prepare(files, None, ColumnChoices(**choices), seed=seed)

    return load
