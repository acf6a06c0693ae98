"""The model classes. Each fits the data, poses a program, and gives its influence."""

from .additive import Additive
from .base import ModelClass
from .compliers import Compliers
from .link import EXPONENTIAL, LOGIT, PROBIT
from .random_slope import RandomSlope
from .ranks import Ranks
from .response_types import ResponseTypes
from .sampled import Sampled

OWN_MODEL: tuple[ModelClass, ...] = (Compliers(), ResponseTypes(), Ranks(), Sampled())
"""The model as it is written. Exactly one of these applies."""

STANDARD_MODELS: tuple[ModelClass, ...] = (
    *OWN_MODEL,
    *(Additive(), PROBIT, LOGIT, EXPONENTIAL, RandomSlope()),
)
"""Those, and every model under which a textbook instrumental-variable estimator is right."""
