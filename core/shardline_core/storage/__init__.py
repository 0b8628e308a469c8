"""Reads and writes files on disk, over HTTP and in S3, and imports neither torch nor a network library up front."""
