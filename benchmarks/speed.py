"""The whole default job beside the tool that users would otherwise run, warm and in turn.

python benchmarks/speed.py
"""

import statistics
import time
import warnings

import numpy as np
import pandas as pd
import peers
from common import header, row

import numpyro_bounds as nb

ROLES = {"outcome": "y", "treatment": "x", "instrument": "z"}


def draw(seed, rows, covariates=0, units=0, awkward=False):
    """A bent response. An awkward first stage is skewed, and changes spread."""
    rng = np.random.default_rng(seed)
    (z, u, v, e), w = rng.normal(size=(4, rows)), rng.normal(size=(covariates, rows))
    unit = rng.integers(units or 1, size=rows)
    own, noise = rng.normal(size=units or 1)[unit], u + 0.5 * v
    noise = np.exp(0.15 * z) * np.expm1(0.3 * noise) / 0.3 if awkward else noise
    x = 0.8 * z + noise + 0.3 * w[:3].sum(0) + 0.5 * own
    y = np.logaddexp(0, x) - u + 0.3 * w.sum(0) + own + e
    columns = {f"w{i}": column for i, column in enumerate(w)}
    return pd.DataFrame({"y": y, "x": x, "z": z + 0.3 * own, "one": 1.0, "unit": unit, **columns})


def covariates(table):
    return [name for name in table if name.startswith("w")]


def ours(**options):
    return lambda table: nb.iv_bounds(table, **ROLES, covariates=covariates(table), **options)


def linearmodels(table):
    return peers.two_stage(table, covariates(table))


def pyfixest(table):
    return peers.fixest(table, covariates(table))


def pynpiv(table):
    return peers.npiv_band(table, np.linspace(*np.quantile(table.x, [0.05, 0.95]), 20))


SMALL, LARGE = {"rows": 10_000}, {"rows": 10**6}
PANEL = ours(absorb="unit", cluster="unit")
# The work, its data, our call, the peer, the most that the ratio may be, and the timed repeats.
CASES = [
    ("10,000 rows", SMALL, ours(), linearmodels, 3, 25),
    ("the same, 10 covariates", SMALL | {"covariates": 10}, ours(), linearmodels, 6, 25),
    ("1,000,000 rows", LARGE, ours(), linearmodels, 1, 3),
    ("the same, 10 covariates", LARGE | {"covariates": 10}, ours(), linearmodels, 2, 3),
    (
        "the same, 100,000 effects",
        LARGE | {"covariates": 10, "units": 100_000},
        PANEL,
        pyfixest,
        3,
        3,
    ),
    ("the same, no covariates", LARGE | {"units": 100_000}, PANEL, pyfixest, 3, 3),
    ("10,000 rows, simultaneous", SMALL, ours(simultaneous=True), pynpiv, 0.02, 1),
]


def seconds(job, table):
    began = time.perf_counter()
    job(table)
    return time.perf_counter() - began


def measure(sizes, jobs, repeats):
    """The median time of each job, on new data each time, after one run to warm it."""
    tables = (draw(seed, **sizes) for seed in range(repeats + 1))
    times = [[seconds(job, table) for job in jobs] for table in tables]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("work", "peer", "peer, s", "ours, s", "ratio", "target", "awkward first stage: ratio")
    for name, sizes, job, peer, target, repeats in CASES:
        theirs, own = measure(sizes, (peer, job), repeats)
        awkward = measure(sizes | {"awkward": True}, (peer, job), repeats)
        cells = theirs, own, own / theirs, target, awkward[1] / awkward[0]
        row(name, f"`{peer.__name__}`", *(f"{cell:.2g}" for cell in cells))
    table = draw(0, **SMALL)
    band = ours(simultaneous=True)(table)
    widths = np.diff([(band.ci_lower, band.ci_upper), pynpiv(table)], axis=1)
    own, theirs = np.median(widths, axis=(1, 2)) / table.y.std()
    print(f"\nOur simultaneous band is {own:.2f} wide, and pynpiv's {theirs:.2f}.")
