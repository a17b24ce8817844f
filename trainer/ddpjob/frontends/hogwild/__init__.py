"""Hogwild: several processes train one model in shared memory, each with its own optimizer, and without locks."""
