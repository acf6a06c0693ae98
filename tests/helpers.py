import warnings
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax

import numpyro_bounds as nb

KEY = jax.random.key(0)
ROLES = {"outcome": "y", "treatment": "x", "instrument": "z"}
GRID = np.array([-2.0, 0.0, 2.0])
LINE = {"basis": nb.PolynomialBasis(1), "guide": nb.AutoLinear, "slack": 0}

EFFECT = {"at": [1], "baseline": 0}
SLOPE = {"estimand": "slope"}
RANKS, ADDITIVE = [nb.RankInvariance()], [nb.AdditiveConfounding()]
simulate = cache(nb.datasets.simulate)


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.BoundsWarning)
        yield


@contextmanager
def compilations():
    compiled = []

    def listen(event, duration, **details):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def normals(count, size, seed=0):
    return np.random.default_rng(seed).normal(size=(count, size))


def clean(size=2000, seed=0):
    """The true curve is x + 0.2 x²."""
    z, c, e, error = normals(4, size, seed)
    x = 2 * z + c + 0.5 * e
    return {"y": x + 0.2 * x**2 - 2 * c + error, "x": x, "z": z}


def iv(data, **options):
    return nb.iv_bounds(data, **{**ROLES, **options})


def mediator(data, **options):
    return nb.mediator_bounds(
        data, **{"outcome": "y", "treatment": "x", "mediator": "m", **options}
    )


def bound(study, **options):
    front_end = nb.mediator_bounds if "leak" in study.roles else nb.iv_bounds
    return front_end(study.data, **{**study.roles, **options})


def width(bounds):
    return bounds.upper - bounds.lower


def ci_width(bounds):
    return bounds.ci_upper - bounds.ci_lower


def middle(bounds):
    return (bounds.lower + bounds.upper) / 2


def covers(bounds, truth):
    """The share of the points at which the interval holds the truth."""
    return np.mean((bounds.ci_lower <= truth) & (truth <= bounds.ci_upper))


def brackets(bounds, truth):
    """The same for the bounds themselves."""
    return np.mean((bounds.lower <= truth) & (truth <= bounds.upper))


def assert_same(first, second, tolerance=1e-6, names=("lower", "upper", "ci_lower", "ci_upper")):
    for name in names:
        np.testing.assert_allclose(getattr(first, name), getattr(second, name), atol=tolerance)


def expand(table):
    """Rows from the counts of x0y0, x0y1, x1y0, x1y1 at each value of z."""
    cells = as_counts(table)
    return {name: np.repeat(cells[name], cells["count"]) for name in "zxy"}


def as_counts(table):
    cells = [(z, i // 2, i % 2, n) for z, row in enumerate(table) for i, n in enumerate(row)]
    return dict(zip(["z", "x", "y", "count"], np.array(cells).T, strict=True))


def response(features, theta):
    return nb.Response(features, theta, scale=1.0)


def make_model(data, outcome=response, degree=2):
    flow = nb.fit_flow(KEY, data["x"], given=data["z"])
    basis = nb.PolynomialBasis(degree).fit(data["x"])

    def model(z, x=None, y=None):
        with numpyro.plate("rows", len(z)):
            z = nb.instrument("z", z)
            x = numpyro.sample("x", flow(z), obs=x)
            theta = numpyro.sample("theta", dist.Normal().expand([basis.size]).to_event(1))
            numpyro.sample("y", outcome(basis(x), theta), obs=y)

    return model


ADAM = optax.adam(0.02)


def routine(model, guide=nb.AutoSmooth, *, do=None, confounded=("x",), slack=0.1, **options):
    loss = nb.Lagrangian(nb.Mean("y", do=do or {"x": GRID}), slack=slack, **options)
    guide = guide(model) if isinstance(guide, type) else guide
    return nb.OptimizeBounds(model, guide, ADAM, loss, confounded={"theta": list(confounded)})
