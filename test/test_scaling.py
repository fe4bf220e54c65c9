import numpy as np
import pytest
import torch

from gpytorch_degp._internal.scaling import Scaling


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_it_is_the_mean_and_standard_deviation_of_the_known_values(convert):
    values = np.random.default_rng(0).normal(3, 2, (50, 3))
    values[::4, 1] = np.nan
    for robust in (False, True):
        expected = np.nanmean(values, 0), np.nanstd(values, 0)
        np.testing.assert_allclose(Scaling.of(convert(values), robust=robust), expected)


def test_one_wild_value_does_not_flatten_the_rest():
    assert Scaling.of(np.append(np.linspace(0, 1, 99), 1e300)[:, None]).scale < 0.5


def test_a_column_is_constant_within_the_rounding_of_its_dtype():
    values = torch.tensor([[0, torch.nan, -5, 1000], [0, torch.nan, -5, 1000.0001]])
    assert Scaling.of(values).scale.round().tolist() == [1, 1, 5, 1000]
    assert (Scaling.of(values.double(), constant_spread=0).scale > 0).tolist() == [False, False, False, True]


def test_rare_flags_and_columns_of_one_unit():
    values = np.column_stack([np.arange(1000) == 0, np.arange(1000) % 2])
    assert Scaling.of(values, damp_rare=True).scale.tolist() == [0.25, 0.5]
    np.testing.assert_allclose(Scaling.of(values, pooled=True).scale, np.sqrt(values.var(0).mean()))


def test_a_constant_rounding_error_is_not_magnified_for_a_network():
    values = torch.tensor([[2e-9, 5e3]]).expand(20, 2)
    assert Scaling.of(values, damp_rare=True).scale.tolist() == [1, 5e3]
