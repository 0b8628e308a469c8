"""Checks that a node can hold a rank: it must have the server's Shardline, and be able to read the model."""
