"""Saves: each rank's files, and the manifest that makes them one checkpoint. docs/checkpoints.md has the format."""
