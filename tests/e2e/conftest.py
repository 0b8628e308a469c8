import pytest

from serving import Server
from tiny import SMOL, write_servable_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """For streams that never end."""
    return write_servable_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="session")
def server():
    flags = ["--dtype", "float32", "--max-model-len", 2048, "--kv-cache-tokens", 8192]
    with Server(SMOL, *flags, api_key="an-api-key") as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with Server(tiny_model, "--replicas", 2, "--max-model-len", 512, "--max-running", 8, "--max-queue", 16) as running:
        yield running
