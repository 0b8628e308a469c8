"""Reads slices of tensors out of files, whatever their format."""
