import pytest

from shardline_core.storage import store
from stores import use_s3


@pytest.fixture
def s3(monkeypatch):
    return use_s3(monkeypatch)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "FIRST_PAUSE_SECONDS", 0.001)
