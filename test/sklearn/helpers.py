import numpy as np
import pandas as pd

from gpytorch_degp.sklearn import DEGPRegressor

QUICK = {"num_members": 3, "hidden_features": (16,), "epochs": 20, "kl_weight": 0.05, "calibrate": False, "lr": 0.03}


def quick(kind=DEGPRegressor, **options):
    return kind(**{**QUICK, "random_state": 0, **options})


def shops(n=200, seed=0):
    """A raw frame, and a target that depends on its number, its category and its date's weekday."""
    generator = np.random.default_rng(seed)
    size, town = generator.normal(size=n), generator.integers(4, size=n)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(200, size=n), "D")
    table = pd.DataFrame({"size": size, "town": np.array(["Ayr", "Bath", "Cork", "Derry"])[town], "day": day})
    return table, size + 2 * town + 2 * (day.day_of_week >= 5) + 0.2 * generator.normal(size=n) - 3
