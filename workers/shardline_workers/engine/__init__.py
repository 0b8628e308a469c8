"""Implements continuous batching: the engine's step, its scheduler, its model runner and its sampler."""
