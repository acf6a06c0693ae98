"""How often the default intervals cover the truth, and how wide they are.

    python benchmarks/default_coverage.py [random] [designs] [panels] [bands] [rejection]

The constants were tuned on random studies 0 to 1,499. Every seed here is another.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import peers
from common import bound, header, pool, row

import numpyro_bounds as nb
from numpyro_bounds.datasets import FAMILIES, NAMES, PITFALLS, Dataset, random_study, simulate

FIRST_SEED = 10_000
STUDIES, BANDS, PANELS = 2000, 600, 300
# pynpiv holds matrices of rows by rows. At 10,000, each worker would need 3 GB and many seconds.
NPIV_ROWS = 1_000
# Samples of each design, at each size.
SAMPLES = {1_000: 100, 20_000: 20, 200_000: 5}
TRUE_ASSUMPTIONS = [
    ("lin2", [nb.Increasing()]),
    ("lin1", [nb.Concave(), nb.Convex()]),
    ("lin2", [nb.Lipschitz(1.0)]),
    ("kinked", [nb.Convex()]),
    ("skewed", [nb.Increasing(), nb.Concave()]),
    ("five-levels", [nb.Concave()]),
    ("binary-outcome", [nb.Increasing()]),
]


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def score(study, low, high, truth):
    """The share of points covered, and the median width."""
    covered = np.mean((low <= truth) & (truth <= high))
    return covered, np.median(high - low) / study.data["y"].std()


def scored(study, **options):
    bounds = bound(study, **options)
    return score(study, bounds.ci_lower, bounds.ci_upper, study.truth(bounds.at))


def drawn(seed):
    """A random study, and the limit that a two-valued instrument needs."""
    study = random_study(seed, [1_000, 10_000][seed % 2])
    return study, [nb.RelativeCurvature(2)] * (study.traits["instrument"] == "two-valued")


def one_study(seed):
    study, assume = drawn(seed)
    covered, width = scored(study, assume=assume)
    slope = bound(study, estimand="slope", assume=assume)
    line = slope.two_stage
    return study.traits | {
        "rows": len(study.data["y"]),
        "covered": covered,
        "width": width,
        "slope": slope.ci_lower[0] <= study.slope <= slope.ci_upper[0],
        "line": line.ci_lower <= study.slope <= line.ci_upper,
        "ratio": (slope.ci_upper - slope.ci_lower)[0] / (line.ci_upper - line.ci_lower),
    }


def random_studies(workers):
    table = pd.DataFrame(workers.map(one_study, seeds(STUDIES), chunksize=10))
    two = table.instrument == "two-valued"
    groups = [("all", table), ("continuous instrument", table[~two])]
    groups += [(f"{rows:,} rows", own) for rows, own in table.groupby("rows")]
    groups += [
        (f"{k.replace('_', ' ')}: {v}", own) for k in FAMILIES for v, own in table.groupby(k)
    ]
    header(
        "studies", "count", "points covered", "width", "slope covered", "by 2SLS", "slope's ratio"
    )
    for name, own in groups:
        held = own[own.standard]
        curve = f"{own.covered.mean():.1%}", f"{own.width.median():.2f}"
        slope = f"{held.slope.mean():.0%}", f"{held.line.mean():.0%}", f"{held.ratio.median():.2f}"
        row(name, len(own), *curve, *slope)


def one_design(name, size, seed, **options):
    return scored(simulate(name, size, seed=seed), **options)


def designs(workers):
    header("design", *(f"{size:,} rows" for size in SAMPLES))
    for names in ([name for name in NAMES if name != "yeast"], PITFALLS):
        widths = []
        for name in names:
            found = [
                np.array(list(workers.map(partial(one_design, name, size), seeds(count))))
                for size, count in SAMPLES.items()
            ]
            widths.append([np.median(own[:, 1]) for own in found])
            cells = zip(found, widths[-1], strict=True)
            row(name, *(f"{own[:, 0].mean():.0%} ({width:.2f})" for own, width in cells))
        row("**median of those**", *(f"({width:.3f})" for width in np.median(widths, axis=0)))


def one_panel(units, periods, seed):
    """Unit and period effects in everything, errors that persist, and a response that bends."""
    rng = np.random.default_rng(seed)
    unit, period = np.divmod(np.arange(units * periods), periods)
    own, (v, u, e) = rng.normal(size=units)[unit], rng.normal(size=(3, units, periods))
    v, u = (0.7 * (part + np.roll(part, 1, axis=1) * (periods > 2)).ravel() for part in (v, u))
    z = v + own + 0.2 * period
    x = 0.6 * z + own + u
    y = x + 0.05 * x**2 + 2 * own - 0.3 * period - u + e.ravel()
    table = pd.DataFrame({"y": y, "x": x, "z": z, "unit": unit, "period": period})
    roles = {"outcome": "y", "treatment": "x", "instrument": "z", "cluster": "unit"}
    study = Dataset("panel", table, roles | {"absorb": ["unit", "period"]}, np.ravel)
    slope, truth = bound(study, estimand="slope"), 1 + 0.1 * 0.6 * 0.1 * (periods - 1)
    theirs = np.ptp(peers.fixest(table, [], "unit + period"))
    return slope.ci_lower[0] <= truth <= slope.ci_upper[0], np.ptp(slope.ends(0)) / theirs


def panels(workers):
    header("units", *(f"{periods} periods" for periods in (2, 4, 10)))
    for units in (100, 1000):
        runs = (workers.map(partial(one_panel, units, t), seeds(PANELS)) for t in (2, 4, 10))
        found = [np.array(list(run)) for run in runs]
        row(units, *(f"{own[:, 0].mean():.0%} ({np.median(own[:, 1]):.2f})" for own in found))


def one_band(peer, seed):
    """A band's score, with the study's size and whether its instrument is continuous."""
    study, assume = drawn(seed)
    rows = len(study.data["y"])
    if peer and (assume or rows > NPIV_ROWS):
        return None
    band = bound(study, assume=assume, simultaneous=True)
    ends = peers.npiv_band(study.data, band.at) if peer else (band.ci_lower, band.ci_upper)
    return rows, not assume, *score(study, *ends, study.truth(band.at))


def bands(workers):
    header("band", "rows", "instrument", "studies", "whole curve held", "width")
    for name, peer in (("ours", False), ("`pynpiv`", True)):
        found = filter(None, workers.map(partial(one_band, peer), seeds(BANDS), chunksize=10))
        table = pd.DataFrame(found, columns=["rows", "continuous", "covered", "width"])
        for (rows, continuous), own in table.groupby(["rows", "continuous"]):
            kind, held = "continuous" if continuous else "two-valued", np.mean(own.covered == 1)
            row(name, f"{rows:,}", kind, len(own), f"{held:.0%}", f"{own.width.median():.2f}")


def rejection(workers):
    header("design", "true assumptions", *(f"{size:,} rows" for size in (500, 10_000)))
    for name, assume in TRUE_ASSUMPTIONS:
        cells = []
        for size in (500, 10_000):
            job = partial(one_design, name, size, assume=assume)
            covered, width = np.array(list(workers.map(job, seeds(40)))).T
            cells.append(f"{np.isnan(width).mean():.0%} rejected, {covered.mean():.0%} covered")
        row(name, ", ".join(f"`{item}`" for item in assume), *cells)


if __name__ == "__main__":
    studies = {"random": random_studies} | {
        f.__name__: f for f in (designs, panels, bands, rejection)
    }
    with pool() as workers:
        for chosen in sys.argv[1:] or studies:
            studies[chosen](workers)
