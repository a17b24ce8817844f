"""Turns DNS off while the ranks connect to each other, so that a restart never waits for a name server.

PyTorch's store looks up the name of every peer, only for its log. If the name server is slow or gone, as it may be
just after a node was lost, each process waits 10 s for that.
"""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Host names come from /etc/hosts alone, in the whole process. Does nothing where the C library is not glibc."""
    try:
        configure = getattr(ctypes.CDLL(None), "__nss_configure_lookup")
        (usual,) = re.findall(rb"^hosts:([^#\n]+)", Path("/etc/nsswitch.conf").read_bytes(), re.MULTILINE)
    except (AttributeError, OSError, ValueError):
        yield
        return
    configure(b"hosts", b"files")
    try:
        yield
    finally:
        configure(b"hosts", usual.strip())
