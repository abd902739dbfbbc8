import pytest

from pytsm.data import assembly
from pytsm.data.reading import cursor


@pytest.fixture
def file(tmp_path):
    def write(text, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.fixture
def small_batches(monkeypatch):
    """512 rows a batch, so that a thousand rows cross every border inside the reader."""
    monkeypatch.setattr(cursor, "BATCH_CELLS", 1)
    monkeypatch.setattr(assembly, "BLOCK_CELLS", 100)
    monkeypatch.setattr(assembly, "GATHER_STEPS", 100)
