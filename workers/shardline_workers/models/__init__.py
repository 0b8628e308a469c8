"""Models, written once over the ops interface."""
