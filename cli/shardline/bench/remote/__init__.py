"""Measures any OpenAI-style server. It shares cores with what it measures, so it imports nothing heavy."""
