"""The two jobs that are large enough for a GPU, on whichever backend JAX picks.

python benchmarks/accelerator.py; JAX_PLATFORMS=cpu python benchmarks/accelerator.py
"""

import time

import jax
import numpy as np
from common import header, row
from features import draw, instrument_job

import numpyro_bounds as nb

NEURAL = {"guide": nb.AutoNeural, "basis": nb.PolynomialBasis(1), "num_steps": 2000}
JOBS = {
    "neural guide, 15 treatments": ({"treatments": 15, "normal": True}, NEURAL),
    "1,000,000 rows": ({"rows": 10**6}, {}),
}

if __name__ == "__main__":
    header(f"job on {jax.devices()[0].device_kind}", "cold, s", "warm, s", "mean width", "statuses")
    for name, (sizes, options) in JOBS.items():
        seconds = []
        for seed in range(2):
            data, began = draw(seed, **sizes), time.perf_counter()
            bounds = instrument_job(data, lambda nb, options=options: options)
            seconds.append(f"{time.perf_counter() - began:.1f}")
        row(
            name,
            *seconds,
            f"{np.mean(bounds.upper - bounds.lower):.4f}",
            ", ".join(set(bounds.status)),
        )
