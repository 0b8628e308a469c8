"""The native CPU back end."""

from importlib.util import find_spec


def native_is_built() -> bool:
    """It is not in a checkout that was never installed, where the other back ends still run."""
    return find_spec(f"{__name__}._native") is not None
