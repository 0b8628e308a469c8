"""Defines the forward pass of each kind of block that `specs` describes."""
