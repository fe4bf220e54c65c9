"""Stores every case of `cases.py` with the package that is on the path, and what the cases predict.

Run it once for each release, from a checkout of that release, with the release's number:

    PYTHONPATH=. python path/to/test/formats/write.py 3
"""

import argparse
import contextlib
import pickle
import tarfile
import tempfile
from pathlib import Path

import cases
import joblib
import torch

import gpytorch_degp as degp


def write_model(case, folder, release):
    model, likelihood = case.built(seed=0)
    model = case.train(model, likelihood, case.data) or model
    torch.save({"model": model.state_dict(), "likelihood": likelihood.state_dict()}, folder / "state.pt")
    if case.pickled:
        (folder / "whole.pkl").write_bytes(pickle.dumps({"model": model, "likelihood": likelihood}))
    if case.networks is not None and release >= 3:
        with contextlib.suppress(TypeError):  # It refuses a likelihood that `from_networks` did not make.
            degp.save(folder / "saved.pt", model, likelihood)
    torch.save(case.predictions(model, likelihood), folder / "expected.pt")
    return model


def write_run(run, folder):
    case, epochs = cases.MODELS[run.model], []

    def interrupt(history):
        epochs.append(history)
        if len(epochs) == run.interrupted:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        cases.fit(
            *case.built(seed=0), case.data, checkpoint=folder / "unfinished.pt", callback=interrupt, **run.options
        )
    pair = case.built(seed=0)
    cases.fit(*pair, case.data, checkpoint=folder / "finished.pt", **run.options)
    torch.save(case.predictions(*pair), folder / "expected.pt")


def write_surrogate(name, folder):
    torch.manual_seed(0)
    steps = 300 if name == "members count" else 10
    model = degp.botorch.fit_degp_model(cases.surrogate(name), steps=steps, seed=0)
    torch.save(model.state_dict(), folder / "state.pt")
    torch.save(model, folder / "whole.pt")
    torch.save(cases.posterior(name, model), folder / "expected.pt")


def write_all(root, release):
    def folder(kind, name):
        print(kind, name, flush=True)
        (root / kind / name).mkdir(parents=True)
        return root / kind / name

    for name, case in cases.MODELS.items():
        if case.since <= release:
            model = write_model(case, place := folder("models", name), release)
            if name == "members":
                torch.save(model, place / "whole.pt")
                joblib.dump(model, place / "whole.joblib")
                joblib.dump(model, place / "compressed.joblib", compress=3)
    for name, run in cases.RUNS.items():
        if cases.MODELS[run.model].since <= release:
            write_run(run, folder("runs", name))
    for name in (name for name, since in cases.SURROGATES.items() if since <= release):
        write_surrogate(name, folder("surrogates", name))
    for name in (name for name, since in cases.AGENTS.items() if since <= release):
        agent, place = cases.played(name), folder("agents", name)
        agent.save(place / "agent.pt")
        torch.save(cases.rewards(agent), place / "expected.pt")
    for name, (estimator, x, y, new, arguments) in cases.estimators(release).items() if release >= 3 else ():
        place = folder("estimators", name)
        (place / "estimator.pkl").write_bytes(pickle.dumps(estimator.fit(x, y, **arguments)))
        torch.save(cases.estimates(estimator, new), place / "expected.pt")


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=int)
    release = parser.parse_args().release
    target = Path(__file__).parents[1] / "fixtures" / f"release_{release}.tar.xz"
    with tempfile.TemporaryDirectory() as root:
        write_all(Path(root), release)
        with tarfile.open(target, "w:xz") as archive:
            archive.add(root, ".", filter=without_owner)


if __name__ == "__main__":
    main()
