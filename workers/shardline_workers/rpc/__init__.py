"""Collective calls: what the supervisor asks of a replica's ranks, in the same ordered stream as its steps."""
