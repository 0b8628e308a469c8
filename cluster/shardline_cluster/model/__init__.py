"""Turns a model's name into weights that fit the machines: it pins, sizes, calibrates and converts them."""
