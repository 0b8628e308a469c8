"""The native CPU back end."""

from importlib.util import find_spec


def native_is_built() -> bool:
    """Tells whether the C++ extension exists. A checkout that was never installed lacks it, and can use a GPU."""
    return find_spec(f"{__name__}._native") is not None
