"""Continuous batching: what runs in each step, and what comes of it."""
