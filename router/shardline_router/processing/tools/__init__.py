"""Parses the reasoning and the tool calls in a reply."""
