import pytest


@pytest.fixture(autouse=True)
def _needs_triton():
    pytest.importorskip("triton", reason="Triton exists only for Linux")


@pytest.fixture(params=["wide tiles", "the tiles of a GPU"])
def any_tiles(request, monkeypatch):
    """The interpreter is given few, wide programs for speed. With a GPU's, work spans programs, and those loop."""
    if request.param == "the tiles of a GPU":
        monkeypatch.setattr("embedrock.backends.cuda.tiling.FIT_TO_WORK", False)
        monkeypatch.setattr("embedrock.backends.cuda.tiling.MAX_PROGRAMS", 2)
