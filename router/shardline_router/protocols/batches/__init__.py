"""Batch jobs: the runner that `shardline batch` shares, and OpenAI's /v1/files and /v1/batches."""
