import pytest
from click_logs import write

from embedrock.data.choices import ColumnChoices
from embedrock.data.dataset import prepare
from embedrock.data.files import Files


@pytest.fixture
def warned():
    return []


@pytest.fixture
def load(tmp_path, warned):
    """Save each content as a file, and prepare them all for training."""

    def load(*contents, decimal=None, seed=0, **choices):
        paths = [write(tmp_path / f"part{index}", content) for index, content in enumerate(contents)]
        files = Files(paths, warn=warned.append, decimal=decimal)
        return prepare(files, None, ColumnChoices(**choices), seed=seed, warn=warned.append, advance=lambda share: None)

    return load
