"""Guides: the classes of μ(node), the mean of θ given the noises and covariates.

A guide never sees the model's arguments, which an intervention would change.
"""

from collections.abc import Callable
from typing import Any

from .core.checks import whole_number


class AutoGuide:
    """Base of the built-in guides. ``model`` is taken as NumPyro's guides take it."""

    hidden: tuple[int, ...] | None = None
    """The widths of its network, if it has one. Without one the exact solver applies."""
    nodewise = False
    """Whether μ may depart from the smooth fit at each node separately."""
    curved = True
    """Whether μ may curve in the noise."""
    description = ""

    def __init__(self, model: Callable[..., Any] | None = None) -> None:
        self.model = model

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    def __repr__(self) -> str:
        return type(self).__name__


class AutoLinear(AutoGuide):
    """μ is linear in the noise: the classical control function, and the strongest assumption."""

    curved = False
    description = "linear in the noise"


class AutoSmooth(AutoGuide):
    """μ is a polynomial or a spline in the noise, as flexible as the data call for."""

    description = "smooth in the noise"


class AutoFree(AutoGuide):
    """μ is any function of the noise: the widest bounds, and no assumption on the guide."""

    nodewise = True
    description = "any function of the noise"


class AutoNeural(AutoGuide):
    """The guide departs from the smooth fit by a network of the node, as in the paper.

    The network gives μ, and also Σ wherever θ's spread changes the outcome's mean.

    Its output is whitened at each node, without which Adam stops far short.
    """

    nodewise = True
    description = "a network of the noise"

    def __init__(
        self, model: Callable[..., Any] | None = None, *, hidden: tuple[int, ...] = (24, 24)
    ) -> None:
        super().__init__(model)
        self.hidden = tuple(whole_number("hidden", width, least=1) for width in hidden)
        whole_number("len(hidden)", len(self.hidden), least=1)
