"""This folder is on a command's PYTHONPATH, so it holds nothing but `sitecustomize`."""
