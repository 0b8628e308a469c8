"""Describes the blocks of a layer as data, for sharding, sizing and planning. It imports no torch."""
