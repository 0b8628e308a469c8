"""Runs one replica: it places and starts the rank actors, and sends them collective RPCs."""
