"""The front ends."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..assumptions import Leak
from ..report.bounds import Bounds
from .job import Options, run_job
from .saving import read_call

Names = str | Sequence[str]


def iv_bounds(
    data: Any,
    *,
    outcome: str,
    treatment: Names,
    instrument: Names,
    estimand: str = "mean",
    at: Any = None,
    baseline: Any = None,
    among: Any = None,
    covariates: Names | None = None,
    absorb: Names | None = None,
    weights: str | None = None,
    cluster: Names | None = None,
    basis: Any = "auto",
    guide: Any = "auto",
    slack: float | str = "auto",
    norm: str = "rms",
    assume: Any = (),
    solver: str = "auto",
    num_steps: int | str = "auto",
    ci_level: float | None = 0.95,
    simultaneous: bool = False,
    rng_key: Any = None,
    progress_bar: bool | None = None,
) -> Bounds:
    """Bound E[outcome | do(treatment)], given an instrument and hidden confounding.

    :param data: a pandas, Polars or PyArrow table, or a mapping of columns.
    :param outcome, treatment, instrument: column names; the last two may be lists of them.
    :param estimand: ``"mean"``; ``"slope"``, the mean over units of the derivative at their own
        treatment; or ``"shift"``, E[Y(X + δ) − Y(X)] for each δ in ``at``.
    :param at: the treatment values, shaped (m,) or (m, p). By default the levels, or a grid from
        the 5% to the 95% quantile.
    :param baseline: a treatment value. Bounds the contrast with it, as one objective.
    :param among: ``"treated"`` or ``"untreated"``, for a two-valued treatment; ``"compliers"``; or
        a mapping from covariates to a value or a list of values. By default, everyone.
    :param covariates: columns to adjust for. The instrument need only be valid given these.
    :param absorb: columns of fixed effects, with any number of levels.
    :param weights: a column of sampling weights, or of counts in a cross-tabulation.
    :param cluster: a column, or two, whose groups are sampled independently where rows are not.
    :param basis: ``"auto"``, ``PolynomialBasis(degree)``, ``SplineBasis(size)``,
        ``NeuralBasis(size)``, or a function from x to its features.
    :param guide: ``"auto"``, ``AutoLinear``, ``AutoSmooth``, ``AutoFree`` or ``AutoNeural``.
    :param slack: the misfit allowed, in standard deviations of the outcome, or ``"auto"``.
    :param norm: ``"rms"`` or ``"max"``: how the misfit is measured.
    :param assume: a list of assumptions, such as ``RelativeCurvature``, ``RankInvariance``,
        ``AdditiveConfounding``, ``DirectEffect``, ``OutcomeRange`` and ``Increasing``.
    :param solver: ``"exact"``, ``"lagrangian"``, or ``"auto"`` for exact wherever it applies.
    :param num_steps: the Lagrangian's steps, or ``"auto"`` to go on until it converges.
    :param ci_level: the confidence level, or ``None`` to skip the intervals.
    :param simultaneous: makes the intervals hold at all points together.
    :param rng_key: a JAX key. The default is fixed, so the same call gives the same answer.
    :param progress_bar: by default it appears once the work has proved long.
    """
    options = Options(
        estimand, at, baseline, among, basis, guide, slack, norm, assume, solver, num_steps,
        ci_level, simultaneous, rng_key, progress_bar,
    )  # fmt: skip
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "instrument": instrument}
    roles |= {"covariates": covariates, "absorb": absorb, "weights": weights, "cluster": cluster}
    return run_job(data, roles, options)


def mediator_bounds(
    data: Any,
    *,
    outcome: str,
    treatment: Names,
    mediator: Names,
    leak: float,
    **options: Any,
) -> Bounds:
    """Bound E[outcome | do(treatment)], given a mediator that carries the whole effect.

    :param mediator: a column name, or a list of them.
    :param leak: how far the mediator may itself be confounded with the outcome: the root mean
        square, in standard deviations of the outcome, of the part of the mean response that
        depends on the mediator's noise. Zero is the front-door formula, and inf is no assumption.
    :param options: any other keyword of :func:`iv_bounds`. ``basis`` and ``assume`` describe the
        outcome's response to the mediator.
    """
    defaults = iv_bounds.__kwdefaults__ or {}
    for name in options.keys() - defaults.keys():
        raise TypeError(f"mediator_bounds() got an unexpected keyword argument {name!r}")
    options = defaults | options
    roles = {"outcome": outcome, "treatment": treatment, "mediator": mediator}
    roles |= {role: options.pop(role) for role in ("covariates", "absorb", "weights", "cluster")}
    return run_job(data, roles, Options(**options), Leak(leak, site="m"))


def rerun(saved: Any, **changes: Any) -> Bounds:
    """Repeat the call behind a saved result, on the data saved with it.

    :param saved: what ``Bounds.to_arviz()`` returned, or what ``arviz.from_netcdf`` read back.
    :param changes: keywords to use in place of the saved ones.
    """
    name, data, keywords = read_call(saved, changes)
    front_ends: dict[str, Callable[..., Bounds]] = {
        f.__name__: f for f in (iv_bounds, mediator_bounds)
    }
    if not isinstance(name, str) or name not in front_ends:
        raise ValueError(f"This file's saved `call` is to {name!r}, which is not a front end.")
    known = set(inspect.signature(front_ends[name]).parameters) - {"data", "options"}
    needed = known - set(iv_bounds.__kwdefaults__ or {})
    for keyword in (keywords.keys() - known - set(iv_bounds.__kwdefaults__ or {})) | (
        needed - keywords.keys() - changes.keys()
    ):
        fault = "lacks" if keyword in needed else "has the unknown keyword"
        raise ValueError(f"This file's saved `call` to {name} {fault} {keyword!r}.")
    return front_ends[name](data, **keywords | changes)
