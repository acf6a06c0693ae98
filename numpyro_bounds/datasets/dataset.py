"""A simulated study with its true answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..core.arrays import Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """``data`` maps names to columns, and ``roles`` holds the keywords that a front end needs.

    ``truth(at)`` is E[Y | do(x)]. A mediator design has its true ``leak`` among the roles.
    A random study also has its true average ``slope``, and the ``traits`` that were drawn for it.
    """

    name: str
    data: dict[str, Array] = field(repr=False)
    roles: dict[str, Any]
    truth: Callable[[Any], Array] = field(repr=False)
    slope: float | None = None
    traits: dict[str, Any] = field(default_factory=dict)
