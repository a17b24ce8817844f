"""Retries a read while its bucket is unreachable, up to a time limit, for a caller that cannot go on without it."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ddpjob.errors import Error
from ddpjob.storage.buckets.client import Unreachable

T = TypeVar("T")

# How long a worker waits.
OUTAGE_SECONDS = 3600
_RETRY_SECONDS = 1


def patiently(call: Callable[[], T], uri: str, seconds: float) -> T:
    """Raises Error."""
    deadline, has_warned = time.monotonic() + seconds, False
    while True:
        try:
            return call()
        except OSError as error:
            if not isinstance(error, Unreachable) or time.monotonic() >= deadline:
                raise Error(f"{uri} cannot be read: {error.strerror}.") from None
            if not has_warned:
                has_warned = True
                logging.getLogger("ddpjob").warning("waiting for %s: %s", uri, error.strerror)
        time.sleep(_RETRY_SECONDS)
