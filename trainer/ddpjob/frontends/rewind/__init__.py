"""Code that several front ends use to bring a restarted script back to where it was.

It finds a batch again in the script's own loaders, samplers and datasets. It also saves and restores the script's small
objects, such as dicts and random generators.
"""
