"""Holds what two or more of the other packages need. Nothing here imports torch."""
