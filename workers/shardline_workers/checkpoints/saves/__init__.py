"""Writes saves, in the format of docs/save-format.md, and computes the checksums of loaded weights."""
