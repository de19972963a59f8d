"""Attention along a pattern, with a file for each back end."""
