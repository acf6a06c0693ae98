"""The main job, a plot and a saved result, with nothing installed but the package itself."""

from importlib.resources import files

import arviz
import numpy as np

import numpyro_bounds as nb

assert "site-packages" in nb.__file__ and (files(nb) / "py.typed").is_file()
study = nb.datasets.simulate("quad2", 2000)
bounds = nb.iv_bounds(study.data, **study.roles)
truth = study.truth(bounds.at)
assert np.mean((bounds.ci_lower < truth) & (truth < bounds.ci_upper)) >= 0.9
bounds.plot().figure.savefig("bounds.png")
bounds.to_arviz().to_netcdf("bounds.nc")
np.testing.assert_allclose(nb.rerun(arviz.from_netcdf("bounds.nc")).upper, bounds.upper)
print(f"numpyro_bounds {nb.__version__} works with ArviZ {arviz.__version__}")
