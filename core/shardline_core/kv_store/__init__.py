"""The KV store: blocks in a folder or on S3, which replicas share and restarts keep."""
