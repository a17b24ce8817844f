"""Starts and ends an attempt's processes, and carries their output."""
