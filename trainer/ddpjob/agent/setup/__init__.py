"""Readies a node before any worker starts: its folders, packages and network."""
