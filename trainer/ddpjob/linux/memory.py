"""Creates shared memory as a file with no path (a memfd), which one process can pass to another over a socket.

Snapshots live in such files. Unlike files in `/dev/shm`, they are not limited by the size of that mount.
"""

import ctypes
import os
import tempfile

_CLOSE_ON_EXEC = 1
_POPULATE_WRITE = 23
# The kernel holds a lock for each call, which the training thread needs to allocate anything large.
PIECE_BYTES = 2**21


def memory_file(name: str) -> int:
    # Through the C library, since conda's builds of Python have no `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is not None and (file := int(create(name.encode(), _CLOSE_ON_EXEC))) >= 0:
        return file
    with tempfile.TemporaryFile() as temporary:  # not on Linux
        return os.dup(temporary.fileno())


def populate(mapping: memoryview) -> None:
    """Takes a mapping's page faults now, and lets other threads run meanwhile. Before Linux 5.14 it does nothing."""
    advise, address = ctypes.CDLL(None).madvise, ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    for start in range(0, len(mapping), PIECE_BYTES):
        length = min(PIECE_BYTES, len(mapping) - start)
        advise(ctypes.c_void_p(address + start), ctypes.c_size_t(length), _POPULATE_WRITE)
