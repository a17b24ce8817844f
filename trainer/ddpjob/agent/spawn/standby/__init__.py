"""Standbys, which spare a restarted worker the script's own imports, such as `transformers`.

The warm process has imported torch, but runs no user code. A standby is a fork of it that has also run the imports at
the top of the script. Workers are then forked from the standby.
"""
