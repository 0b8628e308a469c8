"""Describes each layer's KV cache, and manages its blocks and the prefix cache."""
