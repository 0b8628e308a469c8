import pytest

from tiny import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), attention_bias=True, mlp_bias=True)
