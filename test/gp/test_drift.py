import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp.gp.drift import Forecasts, forecast_errors, growth, growth_features, growth_rate


@given(st.integers(0, 1000))
def test_the_forecasts_are_those_of_a_gp_that_has_seen_only_the_earlier_rows(seed):
    generator = torch.Generator().manual_seed(seed)
    times, y, noise = torch.rand(3, 30, generator=generator, dtype=torch.float64)
    covariance = (-(times[:, None] - times).abs()).exp()
    errors, variances, distances = forecast_errors(covariance, y[:, None], noise[:, None], times)

    origin = times.sort().values[11]  # The first.
    past, row = times <= origin, times.argsort()[12]
    weights = torch.linalg.solve((covariance + noise.diag())[past][:, past], covariance[past, row])
    expected = y[row] - weights @ y[past], 1 + noise[row] - weights @ covariance[past, row], times[row] - origin
    found = errors[0, 0], variances[0, 0], distances[0] * (times.max() - times.min())
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@given(st.floats(0, 50))
def test_the_features_have_the_variance_of_the_growth(distance):
    distance = torch.tensor(distance, dtype=torch.float64)
    torch.testing.assert_close(growth_features(distance).square().sum(), growth(distance))


def test_the_rate_of_each_output_is_recovered():
    distances, rates = 0.25 * torch.rand(4000).double(), torch.tensor([0.0, 3.0, 400.0])
    errors = torch.randn(4000, 3) * (0.1 + rates * growth(distances)[:, None]).sqrt()
    forecasts = Forecasts(errors, torch.full_like(errors, 0.1), distances)
    assert growth_rate(forecasts).tolist() == pytest.approx(rates.tolist(), rel=0.2, abs=0.05)
    # Forecasts that claim to know nothing cannot have gained from a prior that was fitted to their rows.
    assert growth_rate(forecasts, torch.full((3,), 0.1))[0] < 0.05
    assert growth_rate(forecasts, torch.full((3,), 10.0))[0] > 0.5


def test_too_few_rows_give_no_forecast_and_no_drift():
    forecasts = forecast_errors(torch.eye(4), torch.randn(4, 2), torch.ones(()), torch.arange(4.0))
    assert growth_rate(forecasts).tolist() == [0, 0]
