import pytest

from saving import Shards
from shardline_core.storage import store
from shardline_core.storage.keys import write_new_key
from stores import use_s3
from tiny import write_model


@pytest.fixture
def s3(monkeypatch):
    return use_s3(monkeypatch)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("original"), attention_bias=True, mlp_bias=True)
    (folder / "tokenizer.json").write_text('{"words": ["a private vocabulary"]}')
    return folder


@pytest.fixture(scope="session")
def int4(original):
    return Shards(original, quantize="int4-32", tp=2)


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    write_new_key(path := tmp_path_factory.mktemp("keys") / "save.key")
    return path
