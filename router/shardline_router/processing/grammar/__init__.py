"""Turns what a reply must look like into a grammar that a rank is known to compile."""
