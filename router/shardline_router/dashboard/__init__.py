"""Holds the operator's web page. Its files are served as they are written, from static/."""
