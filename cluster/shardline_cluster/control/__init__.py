"""Holds the controller, which owns the desired state and runs the admin operations."""
