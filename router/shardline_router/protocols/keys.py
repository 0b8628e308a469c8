"""Decides which key a path needs."""

from typing import Literal

_OPEN_PATHS = ("/live", "/health", "/v2/health/live", "/v2/health/ready", "/openapi.json")


def key_for(path: str) -> Literal["admin key", "API key"] | None:
    """Names the key that a path needs. It goes by the path, so that no route can be added without a key."""
    if path == "/admin" or path.startswith("/admin/"):
        return "admin key"
    return None if path in _OPEN_PATHS or f"{path}/".startswith("/dashboard/") else "API key"  # the page holds no data
