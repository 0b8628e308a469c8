"""Collectives over torch.distributed, and the store through which ranks find each other."""
