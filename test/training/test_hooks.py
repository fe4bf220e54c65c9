"""What a `Method` can say about how it is trained."""

import math

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import gpytorch_degp as degp
from gpytorch_degp.distributions import Marginals
from gpytorch_degp.models import Method
from test.helpers import regression_data

X, Y = regression_data(40)


class Slopes(Method):
    """The objective has a gradient of 100 for both parameters, so a step shows its rate and whether it is clipped."""

    def __init__(self):
        super().__init__()
        self.own, self.usual = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.progress = []

    def default_batch_size(self, num_rows):
        return num_rows // 4

    def default_steps(self, num_rows, batch_size):
        return 8

    def objective(self, likelihood, data, kl_weight, regularizers):
        return lambda batch: {"fit": 100 * (self.own + self.usual)}

    def parameter_groups(self, lr, data):
        return [{"params": [self.own], "lr": 2 * lr, "schedule": lambda done: done, "optimizer": torch.optim.SGD}]

    def on_progress(self, progress):
        self.progress.append(progress)

    def marginals(self, x):
        return Marginals(x[None, :, :1] + self.own)


def fit(model, **options):
    return degp.fit(model, GaussianLikelihood(), (X, Y), familiarity=False, progress=False, **options)


@pytest.mark.filterwarnings("ignore::gpytorch_degp.CaptureWarning")
@pytest.mark.parametrize("capture", [False, True])
def test_a_method_chooses_its_batches_length_optimiser_and_schedule(capture):
    model = Slopes()
    assert len(fit(model, lr=0.1, capture=capture)) == 2
    assert model.progress == [step / 8 for step in range(8)]
    assert model.own.item() == pytest.approx(100 * 0.2 * sum(model.progress))
    cosine = sum(1 + math.cos(math.pi * done) for done in model.progress) / 2
    assert model.usual.item() == pytest.approx(0.1 * cosine)


def test_the_callers_choices_come_first():
    fit(model := Slopes(), epochs=1, batch_size=20, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01))
    assert [model.own.item(), model.usual.item()] == pytest.approx([2, 2])
    fit(
        model := Slopes(), epochs=1, batch_size=20, lr=0.1, scheduler=lambda optimizer, _: ExponentialLR(optimizer, 0.5)
    )
    assert [model.own.item(), model.usual.item()] == pytest.approx([30, 0.15])


def test_a_resumed_run_goes_on_with_its_progress(tmp_path):
    def interrupt(history):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(Slopes(), checkpoint=tmp_path / "run.pt", callback=interrupt)
    fit(model := Slopes(), checkpoint=tmp_path / "run.pt")
    assert model.progress == [step / 8 for step in range(4, 8)]


def test_a_closed_form_takes_no_steps():
    class Solved(Slopes):
        def objective(self, likelihood, data, kl_weight, regularizers):
            return 1.5

    calls = []
    history = fit(model := Solved(), validation=0.25, callback=calls.append)
    assert history.loss == [1.5] and len(history.validation_loss) == len(calls) == 1 and not model.progress
