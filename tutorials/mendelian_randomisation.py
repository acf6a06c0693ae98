# %% [markdown]
# # Mendelian randomisation, with pleiotropy
#
# Forty simulated variants each raise an exposure a little, and its true effect is 0.3. Each also
# acts on the outcome directly, by up to 0.02 an allele, which no instrument should.

# %%
import numpy as np

import numpyro_bounds as nb

rng = np.random.default_rng(0)
alleles = rng.binomial(2, 0.3, size=(40, 30_000))
lifestyle, own, error = rng.normal(size=(3, 30_000))
exposure = rng.uniform(0.05, 0.15, 40) @ alleles + lifestyle + 0.5 * own
outcome = 0.3 * exposure + rng.uniform(0, 0.02, 40) @ alleles + lifestyle + error
variants = {f"rs{number}": column for number, column in enumerate(alleles)}
data = {"outcome": outcome, "exposure": exposure, **variants}
question = {"outcome": "outcome", "treatment": "exposure", "instrument": list(variants)}

# %% [markdown]
# Taken as valid, the variants overstate the effect, and so does two-stage least squares. Direct
# effects that mostly point one way are nearly invisible to a test of overidentification.

# %%
valid = nb.iv_bounds(data, estimand="slope", **question)
print(valid)

# %% [markdown]
# `DirectEffect` lets each allele move the outcome by up to a stated amount, in either direction.

# %%
allowed = nb.iv_bounds(data, estimand="slope", assume=[nb.DirectEffect(0.02)], **question)
print(allowed)

# %% [markdown]
# If you cannot name that amount, report how large it would have to be to explain the effect away.

# %%
along = valid.sensitivity(direct_effect=[0, 0.02, 0.04, 0.06], plot=True)
print(along)
