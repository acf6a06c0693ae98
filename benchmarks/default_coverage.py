"""How often the default bounds cover the true curve, and how wide they are.

python benchmarks/bounds_coverage.py [bounds] [random-slope] [rejection]
"""

import sys
import warnings
from functools import partial

import numpy as np
from common import bound, header, pool, row

import numpyro_bounds as nb

SAMPLES = {500: 40, 2_000: 40, 10_000: 20, 50_000: 8, 300_000: 3}
DESIGNS = [
    *("lin1", "lin2", "quad1", "quad2", "curved", "kinked", "saturating", "skewed"),
    *("skewed-noise", "changing-spread", "weak", "five-levels", "curved-covariate"),
    *("conditional-instrument", "binary-outcome", "shared-2", "shared-3", "shared-5"),
]
TRUE_ASSUMPTIONS = [
    ("lin2", [nb.Increasing()]),
    ("lin1", [nb.Concave(), nb.Convex()]),
    ("lin2", [nb.Lipschitz(1.0)]),
    ("kinked", [nb.Convex()]),
    ("skewed", [nb.Increasing(), nb.Concave()]),
    ("five-levels", [nb.Concave()]),
    ("binary-outcome", [nb.Increasing()]),
]


def once(name, size, seed, **options):
    """The share of points covered, the mean finite width, and whether any was rejected."""
    study = nb.datasets.simulate(name, size, seed=1000 + seed)
    bounds = bound(study, ci_level=None, **options)
    truth, widths = study.truth(bounds.at), (bounds.upper - bounds.lower) / study.data["y"].std()
    width = widths[np.isfinite(widths)].mean() if np.isfinite(widths).any() else np.nan
    covered = (bounds.lower <= truth) & (truth <= bounds.upper)
    return covered.mean(), width, "rejected" in bounds.status


def repeated(workers, count, *args, **options):
    return np.array(list(workers.map(partial(once, *args, **options), range(count))))


def bounds_study(workers):
    header("design", *(f"{size:,} rows" for size in SAMPLES))
    for name in DESIGNS:
        results = [repeated(workers, count, name, size) for size, count in SAMPLES.items()]
        row(name, *(f"{r[:, 0].mean():.0%} ({np.nanmean(r[:, 1]):.2f})" for r in results))


def with_diagnostics(size, seed):
    study = nb.datasets.simulate("random-slope", size, seed=1000 + seed)
    bounds = bound(study, ci_level=None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.BoundsWarning)
        checks = bounds.diagnostics()
    truth = study.truth(bounds.at)
    covered = ((bounds.lower <= truth) & (truth <= bounds.upper)).mean()
    warned = not all(checks[name].ok for name in ("ranks", "two_stage_least_squares"))
    missed = covered < 0.9
    return covered, missed, not checks["two_stage_least_squares"].ok, warned, missed and not warned


def random_slope_study(workers):
    header(
        "rows",
        "points covered",
        "samples missed",
        "2SLS warns",
        "2SLS or `ranks` warns",
        "missed unwarned",
    )
    for size in (500, 2_000, 10_000):
        results = np.array(list(workers.map(partial(with_diagnostics, size), range(40))))
        row(f"{size:,}", *(f"{share:.0%}" for share in results.mean(axis=0)))


def rejection_study(workers):
    header("design", "true assumptions", *(f"{size:,} rows" for size in (500, 10_000)))
    for name, assume in TRUE_ASSUMPTIONS:
        results = [repeated(workers, 40, name, size, assume=assume) for size in (500, 10_000)]
        cells = [f"{r[:, 2].mean():.0%} rejected, {r[:, 0].mean():.0%} covered" for r in results]
        row(name, ", ".join(f"`{item}`" for item in assume), *cells)


if __name__ == "__main__":
    studies = {
        "bounds": bounds_study,
        "random-slope": random_slope_study,
        "rejection": rejection_study,
    }
    with pool() as workers:
        for chosen in sys.argv[1:] or studies:
            studies[chosen](workers)
