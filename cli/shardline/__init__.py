"""The command line and the Python client."""

from shardline.client import Client, ClientError

__all__ = ["Client", "ClientError"]
