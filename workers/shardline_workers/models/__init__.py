"""Defines the models, each written once over the ops interface."""
