"""Runs the model's replicas on Ray: it sizes, places and supervises them, and changes their weights."""
