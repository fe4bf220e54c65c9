# %% [markdown]
# # From a DataFrame to calibrated intervals
#
# `DEGPRegressor` needs no settings. It scales the columns, fits its prior, and chooses α, the training length
# and the calibration on held-out training rows. The data are scikit-learn's diabetes set, in its raw units.
#
# Run it from the repository's root: `python -m examples.03_dataframe_to_intervals`.

# %%
import os
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from gpytorch_degp.sklearn import DEGPRegressor

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
torch.set_num_threads(1)
X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X["sex"] = X["sex"].map({1: "group 1", 2: "group 2"})
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
print(X_train.head())

# %% [markdown]
# Text columns have to be encoded, and missing values filled in, by an earlier step of a pipeline.

# %%
encoder = make_column_transformer((OneHotEncoder(drop="if_binary"), ["sex"]), remainder="passthrough")
regressor = DEGPRegressor(random_state=0, epochs=2 if SMOKE_TEST else None)
pipeline = make_pipeline(encoder, regressor).fit(X_train, y_train)
print(pd.DataFrame(regressor.history_.trials))
print(f"Chose α = {regressor.kl_weight_:.2g} and {len(regressor.history_)} epochs")

# %% [markdown]
# A pipeline passes on `predict(..., return_std=True)`. The other methods take the encoded rows.

# %%
rows = encoder.transform(X_test)
report = pd.DataFrame({"observed": y_test})
report["mean"], report["std"] = pipeline.predict(X_test, return_std=True)
report[["lower", "upper"]] = regressor.predict_interval(rows, 0.9)
report["epistemic std"], report["noise std"] = regressor.predict_std(rows)
print(report.head().round(1))
print(f"NLL {-regressor.log_predictive_density(rows, y_test).mean():.2f}")

# %% [markdown]
# Do the intervals hold what they say? On 111 rows, chance alone moves the coverage by 3 to 5 points.

# %%
for level in (0.5, 0.8, 0.9, 0.95):
    lower, upper = regressor.predict_interval(rows, level).T
    print(f"{level:.0%} intervals cover {y_test.between(lower, upper).mean():.0%}")

# %% [markdown]
# Give one patient a body-mass index far outside the training range, and the epistemic part grows.

# %%
patients = X_test.iloc[[0] * 100].assign(bmi=np.linspace(10, 80, 100))
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
ordered = report.sort_values("mean").reset_index()
left.fill_between(ordered.index, ordered["lower"], ordered["upper"], alpha=0.3)
left.plot(ordered.index, ordered["mean"], "-", ordered.index, ordered["observed"], "k.")
left.set(title="90% intervals", xlabel="held-out patients, by prediction", ylabel="progression")
right.plot(patients["bmi"], regressor.predict_std(encoder.transform(patients))[0])
right.axvspan(X_train["bmi"].min(), X_train["bmi"].max(), color="grey", alpha=0.2, label="training range")
right.set(title="Epistemic standard deviation", xlabel="body-mass index", ylim=(0, None))
right.legend()
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/intervals.png", dpi=80)

# %% [markdown]
# The fitted pipeline pickles like any other.

# %%
restored = pickle.loads(pickle.dumps(pipeline))
assert np.allclose(restored.predict(X_test), report["mean"])
