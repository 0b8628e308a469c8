"""Implements `--calibrate`: four-bit weights that are rounded to suit the inputs that some text gives them."""
