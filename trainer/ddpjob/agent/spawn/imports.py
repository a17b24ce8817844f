"""Lets a process import modules in a way that suits the workers which are later forked from it.

An import's check for a GPU must not start CUDA, which a fork cannot use. And the imported objects are hidden from the
garbage collector, so that the forks go on sharing their memory.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

# Should an import ask whether there is a GPU, this makes it ask in a way that a fork survives.
FORK_SAFE_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def for_forks() -> Iterator[None]:
    users_choice = os.environ.get(FORK_SAFE_CHECK)
    os.environ[FORK_SAFE_CHECK] = "1"
    gc.disable()  # imports make next to no garbage, and looking for it slows them
    try:
        yield
    finally:
        os.environ.pop(FORK_SAFE_CHECK, None)
        os.environ.update({} if users_choice is None else {FORK_SAFE_CHECK: users_choice})
        gc.freeze()  # so that a collection in a fork does not copy every page
        gc.enable()
