import pytest

from shardline_kernels.backends import available_backends, open_backend


@pytest.fixture(params=[name for name in available_backends() if name != "reference"])
def native_name(request):
    """Every instruction set that this machine can run."""
    return request.param


@pytest.fixture
def native(native_name):
    return open_backend(native_name, threads=3, spin=False)


@pytest.fixture
def reference():
    return open_backend("reference", threads=1, spin=False)
