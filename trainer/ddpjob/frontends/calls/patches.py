"""Wraps a framework's methods while one `train()` or `fit()` runs, and puts the originals back afterwards.

Some of those methods are private, so this module also tells whether ddpjob knows the installed release.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Callable
from typing import Any


class _Wrapped(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A script may pickle or copy a callback or its trainer. That gets the original, and loads without ddpjob."""
        return operator.getitem, (self.args, 0)


class Patches(contextlib.ExitStack):
    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then the arguments. On an instance it sits outside a subclass's override."""
        own = vars(owner)
        self.callback(
            functools.partial(setattr, owner, name, own[name]) if name in own else lambda: own.pop(name, None)
        )
        setattr(owner, name, _Wrapped(wrapper, getattr(owner, name)))

    def silence(self, owner: Any, *names: str) -> None:
        for name in names:
            self.wrap(owner, name, lambda *_, **__: None)


def unknown_release(package: str, version: str, oldest: tuple[int, int], newest: tuple[int, int]) -> str | None:
    """The reason to leave a release alone, since the front ends lean on private methods."""
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return None
    return f"ddpjob knows {package} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}, and this is {version}"
