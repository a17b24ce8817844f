"""Holds only `sitecustomize.py`. The agent puts this folder on the PYTHONPATH of a job that runs a `command`.

Any other module here could hide one of the user's.
"""
