from functools import cache

import pytest

from towers import write_model


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))
