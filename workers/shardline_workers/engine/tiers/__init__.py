"""Moves KV blocks between the device's cache and host memory, the store and other replicas, beside the steps."""
