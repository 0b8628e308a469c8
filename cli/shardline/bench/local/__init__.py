"""Measures a model with no server and no Ray."""
