"""Bases ψ for the response function y = ψ(x)ᵀθ."""

from .base import Basis, FunctionBasis
from .harmonic import HarmonicBasis
from .neural import NeuralBasis
from .polynomial import MOST_PAIRED, PolynomialBasis
from .spline import SplineBasis

__all__ = [
    "MOST_PAIRED",
    "Basis",
    "FunctionBasis",
    "HarmonicBasis",
    "NeuralBasis",
    "PolynomialBasis",
    "SplineBasis",
]
