"""Handles sharded state, of which each rank holds only a part.

These modules list each rank's pieces of the tensors, and decide which rank stores each piece. They also read the pieces
back, even for another number of workers.
"""
