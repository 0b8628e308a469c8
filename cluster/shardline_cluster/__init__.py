"""Placing and supervising ranks on Ray."""
