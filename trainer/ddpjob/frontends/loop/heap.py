"""Speeds up steps on the CPU, by telling glibc to keep the memory that one step frees for the next.

By default glibc hands the free top of its heap back to the kernel, and the next step pays a page fault for every page
of it.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 * 2**20
# glibc's own threshold rises as far as this, but stands still once the other one is set.
_LARGEST_BLOCK_BYTES = 32 * 2**20


def keep_freed_memory() -> None:
    tuned_by_user = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD", "MMAP_MAX")
    )
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
