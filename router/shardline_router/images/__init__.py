"""Turns the URLs of a chat's images into files that are known to be sound."""
