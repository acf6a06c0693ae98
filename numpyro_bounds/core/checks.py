"""Checks of arguments, with errors that name the cause and the remedy."""

import difflib
import inspect
import numbers
import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from .arrays import Array, floats

LIMITS = {
    "rows": 100_000_000,
    "cells": 2_000_000_000,
    "points in `at`": 10_000,
    "treatments": 32,
    "mediators": 32,
    "instrument columns": 500,
    "covariate columns": 500,
    "basis functions": 1_000,
    "coefficients": 5_000,
    "numbers in the program": 200_000_000,
}


class BoundsWarning(UserWarning):
    """A result needs attention; the message gives the cause and what to do."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BoundsWarning, stacklevel=level)


def within_limit(what: str, count: float, remedy: str) -> None:
    if count > LIMITS[what]:
        raise ValueError(f"{int(count):,} {what} is over the limit of {LIMITS[what]:,}. {remedy}")


def listed(names: Iterable[Any], most: int = 12) -> str:
    shown = [repr(name.item() if isinstance(name, np.generic) else name) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def suggest(name: Any, known: Iterable[Any]) -> str:
    """The end of a message about an unknown name."""
    by_text = {str(option).lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_text, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_text[nearest[0]]!r}?"
    return f"Choose from {listed(by_text.values())}."


def one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {listed(options)}; got {value!r}.")


def number(name: str, value: Any, *, least: float = -np.inf, infinite: bool = False) -> float:
    array = np.asarray(value)
    if array.shape or array.dtype.kind not in "iuf":
        raise ValueError(f"`{name}` must be a number; got {value!r}.")
    if np.isnan(array) or array < least or (np.isinf(array) and not infinite):
        kind = "a number" if infinite else "a finite number"
        floor = f" of at least {least:g}" if np.isfinite(least) else ""
        raise ValueError(f"`{name}` must be {kind}{floor}; got {value!r}.")
    return float(array)


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def finite(name: str, values: Any) -> Array:
    """``values`` as floats, all of them finite. ``name`` opens the message."""
    try:
        array = floats(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}") from None
    bad = ~np.isfinite(array)
    if bad.any():
        raise ValueError(
            f"{name} has {bad.sum():,} non-finite value(s), such as {array[bad][0]}. "
            "Remove or replace them."
        )
    return array


def confidence_level(value: Any) -> float | None:
    if value is not None and not 0 < number("ci_level", value) < 1:
        raise ValueError(f"`ci_level` must be between 0 and 1, as 0.95, or None; got {value!r}.")
    return None if value is None else float(value)


def valid_weights(name: str, values: Any, size: int) -> Array:
    weights = finite(name, values)
    if weights.shape != (size,):
        raise ValueError(
            f"{name} must have shape ({size},), one for each row; got {weights.shape}."
        )
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError(
            f"{name} must be zero or more, and not all zero; the smallest is {weights.min():g}."
        )
    return weights
