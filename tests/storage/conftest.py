import pytest

from shardline_workers.storage import store
from stores import s3_server, use_s3


@pytest.fixture(scope="session")
def seaweed():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(seaweed, monkeypatch):
    return use_s3(seaweed, monkeypatch)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "FIRST_PAUSE_SECONDS", 0.001)
