import pytest

from tensorferry import grid
from tensorferry_jobs import migration
from tensorferry_jobs.engine import tasks
from tests.archives import mixed_archive


@pytest.fixture
def source(tmp_path):
    return mixed_archive(tmp_path / "source")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "models.zarr"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Make a model of a few KiB take the path of one of many GiB. Threads share the patch."""
    monkeypatch.setattr(grid, "MAX_CHUNK_BYTES", 1000)
    monkeypatch.setattr(migration, "_SMALL_BYTES", 0)
    monkeypatch.setattr(migration, "_MODEST_BYTES", 0)
    monkeypatch.setattr(tasks, "_SMALLEST_PART", 2000)
