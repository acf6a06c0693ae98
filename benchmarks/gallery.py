"""The gallery's coverage, and its speed beside NUTS.

    python benchmarks/gallery.py [coverage] [speed]

For speed, each model and method has a fresh process with no compilation cache.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from functools import partial

import jax
import numpy as np
from common import header, pool, row
from gallery_models import GALLERY
from numpyro.infer import MCMC, NUTS

ROWS, SAMPLES, STEPS = 3000, 100, 1000
POINTS, SLACKS = 20, {"bounds": "auto", "slack": 0.1}
KEY = jax.random.key(0)


def once(name, seed):
    warnings.simplefilter("ignore")
    example = GALLERY[name]
    data = example.data(ROWS, 1000 + seed)
    bounds, truth = example.routine().run(KEY, STEPS, **data).bounds, example.truth()
    covered = (bounds.ci_lower <= truth) & (truth <= bounds.ci_upper)
    return covered.mean(), np.mean(bounds.ci_upper - bounds.ci_lower) / data["y"].std()


def coverage():
    header("model", "points covered", "median width")
    with pool() as workers:
        for name in GALLERY:
            shares, widths = np.array(list(workers.map(partial(once, name), range(SAMPLES)))).T
            row(name, f"{shares.mean():.1%}", f"{np.nanmedian(widths):.2f}")


def seconds(name, method):
    """On a first data set and on a second, for which NUTS too reuses its compilation."""
    warnings.simplefilter("ignore")
    example, found = GALLERY[name], []
    lengths = {"num_warmup": 1000, "num_samples": 1000, "progress_bar": False}
    mcmc = MCMC(NUTS(example.model), jit_model_args=True, **lengths)
    for seed in range(2):
        data, began = example.data(ROWS, seed), time.perf_counter()
        if method in SLACKS:
            example.routine(POINTS, SLACKS[method]).run(KEY, STEPS, **data)
        else:
            mcmc.run(KEY, **data)
            jax.block_until_ready(mcmc.get_samples())
        found.append(time.perf_counter() - began)
    return found


def speed():
    header("model", "cold, s", "ratio", "second, s", "ratio", "the same, slack 0.1")
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    for name in GALLERY:
        ours, slack, nuts = (
            json.loads(
                subprocess.check_output([sys.executable, __file__, name, m], env=environment)
            )
            for m in ("bounds", "slack", "nuts")
        )
        cells = ours[0], ours[0] / nuts[0], ours[1], ours[1] / nuts[1], slack[1] / nuts[1]
        row(name, *(f"{cell:.2f}" for cell in cells))


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in GALLERY:
        print(json.dumps(seconds(*sys.argv[1:])))
    else:
        for chosen in sys.argv[1:] or ["coverage", "speed"]:
            {"coverage": coverage, "speed": speed}[chosen]()
