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


def typed(n=40):
    """A frame of the cells that format 2 of the pickles read in a way of its own."""
    row, stamps = np.arange(n), pd.date_range("2023-03-20", periods=n, freq="7h", tz="Europe/Berlin")
    columns = {
        "at": stamps,
        "written": stamps.astype(str),
        "day": stamps.tz_localize(None).normalize(),
        "weight": [f"{r % 5} kg" for r in row],
        "rooms": np.array(["1.0", "2", "2.0", "4+"])[row % 4],
        "member": pd.array(row % 2 == 0, "boolean"),
        "shop": pd.array(123456789012345600 + 9 * (row % 4), "Int64"),
        "wait": pd.to_timedelta(row, "h"),
        "raw": [b"a", b"b"] * (n // 2),
        "note": [f"order {r % 24} was {'fine' if r % 3 else 'late'}" for r in row],
        "constant": 7.0,
    }
    return pd.DataFrame(columns)
