import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpytorch_degp import RegressionPrediction, TargetLikelihood
from gpytorch_degp.likelihoods.families.choice import candidates, suits
from gpytorch_degp.likelihoods.families.residuals import _fit_mixture
from gpytorch_degp.likelihoods.packed import Observed

Z = np.random.default_rng(0).normal(size=1000)


def observed(y):
    return Observed.of(y).column(0)


@pytest.mark.parametrize(
    ("y", "bounds"),
    [
        (Z, (None, None)),
        (Z.round(1), (None, None)),
        ((10 * Z).round(), (None, None)),
        (np.random.default_rng(0).poisson(3, 1000), (None, None)),
        (np.arange(1000) % 20 / 7, (None, None)),
        (Z.clip(-1.5, 2), (-1.5, 2)),
        ((90 + 10 * Z).round().clip(max=100), (None, 100)),
        ((3.5 + 1.3 * Z).round().clip(1, 5), (1, 5)),
        (Z.clip(max=0), (None, 0)),
        (1e-9 * (Z > 1), (0, 1e-9)),
    ],
)
def test_only_a_pile_is_taken_for_a_limit(y, bounds):
    assert TargetLikelihood(y).bounds == [bounds]
    assert TargetLikelihood(y, "symmetric").bounds == [(None, None)]


@pytest.mark.parametrize(("y", "count"), [(Z, 0), (np.exp(Z), 0), (Z.round(), 0), (Z + 8 * (np.arange(1000) % 3), 3)])
def test_modes_are_tried_only_for_separate_groups(y, count):
    assert len(candidates(observed(y), "auto")[-1].modes or ()) == count


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(-9, 9), st.sampled_from([Z, np.exp(Z), Z.clip(0), Z.clip(-1, 1), Z + 8 * (Z > 0), Z**3]))
def test_a_change_of_unit_leaves_the_working_values(log_unit, y):
    plain, scaled = (candidates(observed(y * unit), "auto") for unit in (1, 10**log_unit))
    assert [family.name for family in plain] == [family.name for family in scaled]
    for first, second in zip(plain, scaled, strict=True):
        torch.testing.assert_close(second.to_working(torch.tensor(y * 10**log_unit)), first.to_working(torch.tensor(y)))


def test_a_limit_is_found_in_float32_too():
    y = torch.tensor(Z.clip(-0.7, 0.1))
    likelihood = TargetLikelihood(y.float(), bounds=(-0.7, 0.1)).eval()
    prediction = RegressionPrediction(torch.zeros(1, 1000, 1), torch.ones(1000, 1), likelihood)
    torch.testing.assert_close(prediction.log_prob(y.float()), prediction.log_prob(y))


def test_a_family_is_outgrown_past_its_limit_or_an_old_cap():
    limited, count = candidates(observed(Z.clip(max=1)), "auto")[0], candidates(observed([1, 5]), "count")[0]
    assert suits(limited, observed([0.5, 1.0])) and not suits(limited, observed([0.5, 1.1]))
    assert suits(count, observed([900])) and not suits(count._replace(high=5.0), observed([900]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, 2)}, "within its bounds, 0 to 2, got 3 at position 2"),
        ({"bounds": (3, 0)}, "low below high"),
        ({"bounds": 3}, r"\(low, high\)"),
        ({"bounds": [(0, 5), (0, 5)]}, "each of 1 target"),
        ({"distribution": "binary"}, "has 3 values"),
    ],
)
def test_bounds_and_families_that_cannot_hold_the_targets_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        TargetLikelihood([0, 2, 3], **options)


def test_the_noise_s_mixture_is_found_from_censored_errors():
    errors = torch.tensor(np.where(np.arange(1000) % 4, -1 + 0.5 * Z, 3 + 0.5 * Z))
    ends = torch.tensor(np.random.default_rng(1).uniform(-2, 5, 1000))
    (share, mean, _), _ = _fit_mixture(
        errors.minimum(ends), errors.masked_fill(ends < errors, 1e6), torch.ones(1000).double()
    )
    assert share[mean > 1].sum() == pytest.approx(0.25, abs=0.04) and share @ mean == pytest.approx(0, abs=0.15)
