"""Stepping into a framework where it offers no hook."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from slurmkit.core.errors import UsageError


@contextlib.contextmanager
def wrapping(target: Any, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """For a while, this one object's methods go through the wrappers, which get the original first."""
    if missing := [name for name in wrappers if not hasattr(target, name)]:
        raise UsageError(
            f"slurmkit cannot resume with this version of {type(target).__module__.partition('.')[0]}: "
            f"its {type(target).__name__} has no {', '.join(missing)}",
            "Install the version named in slurmkit's constraints.txt.",
        )
    own = {name: vars(target)[name] for name in wrappers if name in vars(target)}
    vars(target).update({name: functools.partial(wrappers[name], getattr(target, name)) for name in wrappers})
    try:
        yield
    finally:
        for name in wrappers:
            del vars(target)[name]
        vars(target).update(own)
