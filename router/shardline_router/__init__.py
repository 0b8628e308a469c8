"""The router serves the APIs, turns text into tokens and back, and spreads requests over the replicas."""
