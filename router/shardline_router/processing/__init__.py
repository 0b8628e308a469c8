"""Turns a request into token ids, and sampled tokens into text, reasoning and tool calls."""
