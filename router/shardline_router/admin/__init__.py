"""Serves the operator's routes, and runs the autoscaling loop."""
