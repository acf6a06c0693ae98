# %% [markdown]
# # A judge design
#
# Cases go at random to 100 judges, who detain between 25% and 55% of defendants. In this simulation
# detention raises the chance of conviction by 0.15 for those whom some judge would detain. It
# lowers it by as much for most of the others, so the effect on everyone is 0.03.

# %%
import numpyro_bounds as nb

study = nb.datasets.simulate("judges", 40_000)
data = {"convicted": study.data["y"], "detained": study.data["x"], "judge": study.data["z"]}
question = {"outcome": "convicted", "treatment": "detained", "instrument": "judge"}
question |= {"estimand": "slope", "cluster": "judge"}

# %% [markdown]
# The judges disagree about 30% of defendants, and say nothing about the rest. So the bounds on
# everyone's effect are a little over 0.7 wide, where they would be 1 wide with no instrument.

# %%
everyone = nb.iv_bounds(data, **question)
print(everyone)
everyone.plot_first_stage()

# %% [markdown]
# The effect on those whom the judges disagree about is identified. Each case is left out of its own
# judge's leniency.

# %%
compliers = nb.iv_bounds(data, among="compliers", **question)

# %% [markdown]
# A named guide carries that effect to defendants whom no judge moves. Here that assumption is
# false, and nothing in the data can show it.

# %%
extrapolated = nb.iv_bounds(data, guide=nb.AutoLinear, **question)
results = {"everyone": everyone, "compliers": compliers, "extrapolated": extrapolated}
print(nb.compare(results).to_string())
