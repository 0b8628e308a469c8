"""Knows the API keys: their file, which one a request came with, and what each may use."""
