"""Finds a model's weights, and loads, shards, quantizes and saves them."""
