import pytest


@pytest.fixture
def small_chunks(monkeypatch):
    """Split a small matrix into many tasks and chunks, as for a large cohort."""
    monkeypatch.setattr("megamorph.stats.chunked_matrix._MAX_CHUNK_SIZE", 7_000)
    monkeypatch.setattr("megamorph.stats.chunked_matrix._MAX_TASK_SIZE", 30_000)
    monkeypatch.setattr("megamorph.stats.chunked_matrix._ROWS_PER_READ", 17)
