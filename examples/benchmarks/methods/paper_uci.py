"""The paper's UCI protocol: 10 members of 2×256, 5 folds, α chosen on validation rows.

    python -m examples.benchmarks.methods.paper_uci --data-dir DIR

Training is 1,000 epochs of Adam on batches of 256, from a rate of 0.01 that falls by 0.99 every 5 epochs.
The paper takes each set's noise and prior variance from earlier work. Here the noise is fitted, and the prior
is the analytic NN-GP with the default variances. It resumes where it stopped.
"""

from dataclasses import replace

from ..common import benchmark_parser, markdown_table, start, summarize
from ..tables.uci_data import LARGE, SMALL, load
from .folds import NUM_FOLDS, cross_validate
from .setups import EXACT, Setup

PAPER = Setup(hidden=(256, 256), members=10, epochs=1000, lr=0.01, batch_size=256, paper_schedule=True)
METHODS = ("DE-GP", "Deep ensemble", "Regularised ensemble", "Anchored ensemble", EXACT)


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "paper_uci", data=True, methods=METHODS, smoke=True)
    parser.add_argument("--sets", nargs="+", choices=(*SMALL, *LARGE), default=SMALL)
    parser.add_argument("--max-steps", type=int, help="shorten each run to this many steps, with the same total decay")
    args = parser.parse_args(argv)
    results, setup, rows = start(args), replace(PAPER, max_steps=args.max_steps), []
    if args.smoke:
        setup = replace(setup, hidden=(4, 4), members=2, max_steps=1)
    for name in args.sets:
        x, y, _ = load(args.data_dir, name)
        runs = {method: cross_validate(results, method, setup, name, x, y, NUM_FOLDS) for method in args.methods}
        for method, (choice, scores) in runs.items():
            ours = runs["DE-GP"][1] if "DE-GP" in runs and method != "DE-GP" else None
            gaps = [] if ours is None else [a["nll"] - b["nll"] for a, b in zip(scores, ours, strict=True)]
            chosen = ", ".join(f"`{option}={value}`" for option, value in choice.items()) or "–"
            nll, rmse = (summarize(fold[field] for fold in scores) for field in ("nll", "rmse"))
            rows.append([name, method, chosen, nll, rmse, summarize(gaps)])
    print(markdown_table(["Set", "Method", "Chosen", "NLL", "RMSE", "NLL above DE-GP's"], rows))


if __name__ == "__main__":
    main()
