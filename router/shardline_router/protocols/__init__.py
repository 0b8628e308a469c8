"""Holds each protocol's translators, and the HTTP plumbing that they share. Nothing below knows a protocol."""
