"""A default fit on 65,000 rows with thousands of levels, beside one fit of CatBoost, in one process.

    python -m examples.benchmarks.tables.large

The table is InstEval: students' ratings of lectures, from 1 to 5, with 2,972 students and 1,128 lecturers.
"""

from functools import partial

import numpy as np
import scipy.stats

from gpytorch_degp.sklearn import DEGPRegressor

from ..common import benchmark_parser, markdown_table, start, timed
from .real_data import Task, load
from .real_peers import LEVELS, crps, text_columns

METHODS = ("DE-GP", "α = 0", "CatBoost")
TASK = Task("lme4/InstEval", "y", codes=("s", "d", "dept"))


def measure(method: str, rows: int, smoke: bool) -> dict[str, float]:
    x = load(TASK).sample(frac=1, random_state=0)
    y = x.pop(TASK.target).to_numpy()
    if method == "CatBoost":
        import catboost

        options = {"verbose": False, "allow_writing_files": False, "thread_count": 1, "early_stopping_rounds": 40}
        model = catboost.CatBoostRegressor(3 if smoke else None, cat_features=text_columns(x), **options)
        cut = rows - rows // 13  # As many held-out rows as the estimator takes.
        seconds = timed(lambda: model.fit(x[:cut], y[:cut], eval_set=(x[cut:rows], y[cut:rows])))[1]
        mean, spread = model.predict(x[-8000:]), model.best_score_["validation"]["RMSE"]
        quantiles = scipy.stats.norm.ppf(LEVELS, mean[:, None], spread).round().clip(y.min(), y.max())
    else:
        model = DEGPRegressor(kl_weight="auto" if method == "DE-GP" else 0, epochs=1 if smoke else None, random_state=0)
        seconds = timed(lambda: model.fit(x[:rows], y[:rows]))[1]
        mean, quantiles = model.predict(x[-8000:]), model.predict_quantiles(x[-8000:], LEVELS)
    return {"seconds": seconds, "rmse": np.sqrt(np.mean((mean - y[-8000:]) ** 2)), "crps": crps(quantiles, y[-8000:])}


def measure_warm(method: str, rows: int, smoke: bool) -> dict[str, float]:
    """A brief fit comes first, so that neither method is charged for the modules that it imports late."""
    measure(method, 100, True)
    return measure(method, rows, smoke)


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "large_table", methods=METHODS, smoke=True)
    parser.add_argument("--rows", type=int, default=65_000, help="training rows, up to 65,421")
    args = parser.parse_args(argv)
    results, rows = start(args), []
    for method in args.methods:
        key = {"method": method, "rows": args.rows, "smoke": args.smoke}
        found = results.get(key, partial(measure_warm, **key))
        rows.append([method, f"{found['seconds']:.1f}", f"{found['rmse']:.3f}", f"{found['crps']:.3f}"])
    print(markdown_table(["Method", "Fit (s)", "RMSE", "CRPS"], rows))


if __name__ == "__main__":
    main()
