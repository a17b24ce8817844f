"""Finds a place in a script's own data again, and saves its own small objects."""
