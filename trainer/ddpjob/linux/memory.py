"""Memory that is a file, so that processes can pass it to each other. `/dev/shm`'s size does not cap it."""

import ctypes
import os
import tempfile

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    # Through the C library, since conda's builds of Python have no `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is not None and (file := int(create(name.encode(), _CLOSE_ON_EXEC))) >= 0:
        return file
    with tempfile.TemporaryFile() as temporary:  # not on Linux
        return os.dup(temporary.fileno())
