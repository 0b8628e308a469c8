"""The command line and the Python client."""

from shardline.client import Client, ClientError, OperationError
from shardline_router.admin.record import Operation

__all__ = ["Client", "ClientError", "Operation", "OperationError"]
