"""The native CPU back end."""

import sys
from importlib.util import find_spec


def native_is_built() -> bool:
    """It is not in a checkout that was never installed, where the other back ends still run."""
    name = f"{__name__}._native"
    return name in sys.modules or find_spec(name) is not None
