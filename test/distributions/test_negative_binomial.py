import numpy as np
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpytorch_degp.distributions.negative_binomial import NegativeBinomial


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(-3, 4), st.floats(0.3, 50), st.integers(0, 10), st.integers(1, 60))
def test_it_agrees_with_scipy(log_mean, size, lower, width):
    ours = NegativeBinomial(*torch.tensor([[log_mean], [size]], dtype=torch.float64))
    theirs, counts = scipy.stats.nbinom(size, size / (size + np.exp(log_mean))), np.arange(8000.0)
    np.testing.assert_allclose(ours.log_prob(torch.tensor(counts[:99])), theirs.logpmf(counts[:99]), rtol=1e-7)
    np.testing.assert_allclose(ours.cdf(torch.tensor(counts[:99] - 1)), theirs.cdf(counts[:99] - 1), rtol=1e-7)
    np.testing.assert_allclose(torch.cat([ours.mean, ours.expand((1,)).variance]), theirs.stats(), rtol=1e-9)
    clipped, masses = counts.clip(lower, lower + width), theirs.pmf(counts)
    expected = masses @ clipped, masses @ (clipped - masses @ clipped) ** 2
    np.testing.assert_allclose(torch.cat(ours.clipped_moments(lower, lower + width)), expected, atol=1e-7)


def test_the_gradient_of_a_censored_count_is_that_of_its_sum():
    log_mean, size = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in ([0.0, 2, 3], [0.5, 4, 30]))
    low = torch.tensor([3.0, 2, 25], dtype=torch.float64)
    counts = torch.arange(400.0, dtype=torch.float64).unsqueeze(1)
    summed = NegativeBinomial(log_mean, size).log_prob(counts).masked_fill(counts < low, -np.inf).logsumexp(0)
    found = NegativeBinomial(log_mean, size).interval_log_prob(low, low + np.inf)
    torch.testing.assert_close(found, summed)
    torch.testing.assert_close(
        *(torch.autograd.grad(v.sum(), [log_mean, size]) for v in (found, summed)), atol=1e-4, rtol=1e-3
    )
