"""Standbys: forks of the warm process that have run a script's leading imports, and fork its workers."""
