import pytest


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("pointmill.formats.protocol.CHUNK_POINTS", 3)
