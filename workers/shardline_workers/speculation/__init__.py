"""Guesses the next tokens of a sequence, and decides how many of them a step should check. It has no tensors."""
