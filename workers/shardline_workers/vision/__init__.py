"""Turns the images of a prompt into rows of embeddings, on rank 0."""
