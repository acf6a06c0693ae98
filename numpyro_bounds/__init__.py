"""Bounds on E[Y | do(x)] under hidden confounding, for NumPyro."""

from . import datasets
from .assumptions import (
    AdditiveConfounding,
    Assumption,
    Concave,
    Convex,
    Decreasing,
    DirectEffect,
    Increasing,
    Leak,
    Lipschitz,
    NoDefiers,
    OutcomeRange,
    RankInvariance,
    RelativeCurvature,
    Shape,
)
from .bases import Basis, HarmonicBasis, NeuralBasis, PolynomialBasis, SplineBasis
from .classes import STANDARD_MODELS
from .classes.base import ModelClass
from .classes.estimate import Estimator, Linearised
from .core.checks import BoundsWarning
from .distributions.flow import Flow
from .distributions.flow_distribution import AutoFlow
from .distributions.response import Coefficients, Response
from .estimands import Estimand, Functional, Mean, Shift, Slope
from .first_stage.fit import fit_flow
from .first_stage.two_stage import TwoStage
from .frontend.api import iv_bounds, mediator_bounds, rerun
from .guides import AutoFree, AutoLinear, AutoNeural, AutoSmooth
from .loss import Lagrangian
from .model.handlers import absorb, cluster, covariate, instrument
from .report.bounds import Bounds, compare
from .report.diagnostics import Diagnostics
from .report.extreme import ExtremeModel
from .report.sensitivity import Sensitivity
from .routine import BoundsResult, OptimizeBounds

__version__ = "0.2.1"

__all__ = [
    "STANDARD_MODELS",
    "AdditiveConfounding",
    "Assumption",
    "AutoFlow",
    "AutoFree",
    "AutoLinear",
    "AutoNeural",
    "AutoSmooth",
    "Basis",
    "Bounds",
    "BoundsResult",
    "BoundsWarning",
    "Coefficients",
    "Concave",
    "Convex",
    "Decreasing",
    "Diagnostics",
    "DirectEffect",
    "Estimand",
    "Estimator",
    "ExtremeModel",
    "Flow",
    "Functional",
    "HarmonicBasis",
    "Increasing",
    "Lagrangian",
    "Leak",
    "Linearised",
    "Lipschitz",
    "Mean",
    "ModelClass",
    "NeuralBasis",
    "NoDefiers",
    "OptimizeBounds",
    "OutcomeRange",
    "PolynomialBasis",
    "RankInvariance",
    "RelativeCurvature",
    "Response",
    "Sensitivity",
    "Shape",
    "Shift",
    "Slope",
    "SplineBasis",
    "TwoStage",
    "absorb",
    "cluster",
    "compare",
    "covariate",
    "datasets",
    "fit_flow",
    "instrument",
    "iv_bounds",
    "mediator_bounds",
    "rerun",
]
