"""Resolves a model's name to its files, on disk, at a URI or on the hub, and pins them."""
