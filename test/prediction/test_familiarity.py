"""The novelty of a row, its conformal p-value, and `prediction.familiarity`."""

import copy
import pickle

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RationalQuadratic
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.data.clusters import cluster_means
from gpytorch_degp.models import as_method
from gpytorch_degp.prediction.familiarity import Familiarity, Novelty, _search_by_blocks
from gpytorch_degp.prediction.readings import sketch

SCORES = st.lists(st.integers(-20, 20), max_size=30)


def ring(count, seed):
    angles, noise = torch.randn(2, count, 1, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.cat([(9 * angles).cos(), (9 * angles).sin(), angles.sign() + noise / 10], 1)


def test_novelty_is_an_exact_gps_variance_given_means_that_are_no_rows():
    novelty = Novelty().fit(rows := ring(200, 0), 256)
    gp = GaussianProcessRegressor(RationalQuadratic(0.5**0.5, alpha=1), alpha=0.003, optimizer=None)
    deviation = gp.fit(novelty.centers, torch.zeros(20)).predict(novelty.scaled(3 * rows), return_std=True)[1]
    torch.testing.assert_close(novelty(3 * rows), torch.tensor(deviation) ** 2)
    assert torch.cdist(novelty.centers, novelty.scaled(rows)).min() > 1e-3


@pytest.mark.parametrize("width", [3, 60])
def test_columns_that_stop_going_together_are_novel(width):
    rows = torch.randn(700, 2) @ torch.randn(2, width) + 0.03 * torch.randn(700, width)
    familiarity = Familiarity().fit(rows[:300])
    assert 0.015 < (familiarity(rows[300:]) < 0.05).double().mean() < 0.09
    shuffled = torch.stack([column[torch.randperm(400)] for column in rows[300:].T], 1)
    assert degp.metrics.auroc(-familiarity(rows[300:]), -familiarity(shuffled)) > 0.8


def test_cross_fitted_rows_score_as_new_ones_do_and_a_gap_is_unfamiliar():
    familiarity = Familiarity().fit(ring(1000, 0))
    assert (familiarity(ring(2000, 1)) < 0.1).double().mean() == pytest.approx(0.1, abs=0.035)
    versions = torch.stack([torch.zeros(3), ring(1, 2)[0]])
    assert (familiarity(versions) < 0.05).tolist() == [True, False]
    assert familiarity(versions.unsqueeze(0)) == familiarity(versions).max()


@given(SCORES, SCORES)
def test_one_score_gives_the_textbook_p_value(ordinary, new):
    expected = [(1 + sum(score >= value for score in ordinary)) / (1 + len(ordinary)) for value in new]
    found = Familiarity().fit(None, torch.tensor(ordinary))(None, torch.tensor(new))
    assert found.tolist() == pytest.approx(expected)


@given(SCORES, SCORES)
def test_the_search_of_an_exported_graph_is_a_sorted_search(ordinary, new):
    ascending, values = (torch.tensor([part, [-value for value in part]]).double() for part in (ordinary, new))
    ascending = ascending.sort().values
    assert torch.equal(_search_by_blocks(ascending, values), torch.searchsorted(ascending, values))


def test_joined_scores_flag_one_ordinary_row_in_twenty_and_a_row_that_is_odd_in_any_one():
    shared, *own = torch.randn(3, 9000, generator=torch.Generator().manual_seed(0))
    scores = torch.stack([shared + own[0], (shared + own[1]).exp(), torch.zeros(9000)], 1)
    familiarity = Familiarity().fit(None, scores[:3000])
    assert (familiarity(None, scores[3000:]) < 0.05).double().mean() == pytest.approx(0.05, abs=0.015)
    assert (familiarity(None, torch.tensor([[50, 1, 0], [0, torch.nan, 0], [0, 1, 1]])) < 0.05).all()


@pytest.mark.parametrize("rows", [torch.ones(1, 2), torch.full((50, 2), 0.1), ring(30, 0)[:, :2]])
def test_it_is_stored_and_cast_whatever_the_rows(rows):
    fitted, loaded, new = Familiarity().fit(rows), Familiarity(), torch.randn(7, 2)
    loaded.load_state_dict(fitted.state_dict())
    assert torch.equal(loaded.half()(new), fitted(new))
    assert (fitted(new + 1000) == 1 / (1 + len(rows))).all()


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="Call fit first"):
        Familiarity()(None, torch.ones(3))
    with pytest.raises(ValueError, match="no NaN"):
        Familiarity().fit(None, torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="Expected 2 score"):
        Familiarity().fit(None, torch.ones(3, 2))(None, torch.ones(3))


QUICK = dict(epochs=3, kl_weight=0.1, progress=False, seed=0)


def pair(task="regression", inputs=3):
    members = degp.MLPEnsemble(inputs, (16,), 1 if task == "regression" else 3, num_members=4)
    likelihood = GaussianLikelihood() if task == "regression" else degp.TemperedSoftmaxLikelihood(3)
    return degp.DeepEnsembleGP(members, degp.NNGPKernel(1)), likelihood


def data(task="regression", rows=600):
    x = torch.randn(rows, 3)
    return x, x[:, 0].sin() if task == "regression" else x.argmax(1)


def familiarity(pair, x, **options):
    return degp.predict(*pair, x, **options).familiarity


@pytest.mark.parametrize("task", ["regression", "classes"])
@pytest.mark.parametrize("validation", [None, 0.5], ids=["left out", "held out"])
def test_it_rejects_the_stated_share_of_ordinary_rows_and_all_far_ones(task, validation):
    fitted = pair(task)
    degp.fit(*fitted, data(task, 1200 if validation else 600), validation=validation, **QUICK)
    ordinary = familiarity(fitted, torch.randn(2000, 3))
    assert ordinary.shape == (2000,) and 0 < ordinary.min() <= ordinary.max() <= 1
    assert 0.025 < (ordinary < 0.05).float().mean() < 0.08 and 0.4 < (ordinary < 0.5).float().mean() < 0.6
    assert familiarity(fitted, 6 + torch.randn(50, 3)).max() < 0.05


def test_it_is_stored_and_exported_and_does_not_depend_on_the_batch():
    fitted, x = pair("classes"), 1.5 * torch.randn(30, 3)
    degp.fit(*fitted, data("classes"), validation=0.3, **QUICK)
    safetensors, state = pytest.importorskip("safetensors.torch"), fitted[0].state_dict()
    expected, rebuilt = familiarity(fitted, x), pair("classes")
    rebuilt[0].load_state_dict(safetensors.load(safetensors.save({k: v.cpu() for k, v in state.items()})))
    degp.calibrate(*fitted, *data("classes"))
    found = [familiarity(other, x) for other in (fitted, rebuilt, copy.deepcopy(fitted))]
    found += [familiarity(fitted, x, batch_size=7), familiarity(fitted, DataLoader(TensorDataset(x), 4))]
    found += [pickle.loads(pickle.dumps(degp.predict(*fitted, x))).familiarity]
    found += [degp.export(*fitted, x[:3], outputs=["familiarity"]).module()(x)["familiarity"]]
    for values in found:
        torch.testing.assert_close(values, expected)


def test_further_training_ends_it_and_calibrate_brings_it_back():
    (model, likelihood), (x, y) = pair(), data()
    degp.fit(model, likelihood, (x, y), **QUICK)
    degp.fit(model, likelihood, (x, y), familiarity=False, **QUICK)
    with pytest.raises(AttributeError, match=r"degp\.calibrate"):
        familiarity((model, likelihood), x)
    degp.calibrate(model, likelihood, *data())
    assert 0.02 < (familiarity((model, likelihood), torch.randn(1000, 3)) < 0.05).float().mean() < 0.09


def test_a_column_in_a_small_unit_counts_as_much_as_the_others():
    fitted, (x, y), units = pair(), data(), torch.tensor([1.0, 1.0, 1e-9])
    degp.fit(*fitted, (x * units, y), **QUICK)
    assert (familiarity(fitted, torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 9.0]]) * units) < 0.05).tolist() == [0, 1]


def test_tokens_of_any_length_are_judged_by_the_members_alone():
    members = degp.Ensemble(lambda: nn.Sequential(nn.EmbeddingBag(40, 4), nn.Linear(4, 1)), 4)
    model = degp.DeepEnsembleGP(members, degp.NNGPKernel(1), prior_inputs=lambda tokens: tokens[:, :2] / 40)
    fitted = model, GaussianLikelihood()
    degp.fit(*fitted, (torch.randint(20, (400, 6)), torch.zeros(400)), validation=0.5, **QUICK | dict(epochs=20))
    known, new = (familiarity(fitted, torch.randint(low, low + 20, (200, 5))) for low in (0, 20))
    assert new.median() < 0.5 * known.median()


def test_a_sketch_keeps_the_distances_between_wide_rows():
    rows = torch.randn(20, 3000).cumsum(1)
    assert (torch.pdist(sketch(rows)) / torch.pdist(rows)).log().abs().max() < 0.3


def test_a_network_is_read_by_its_features_and_a_blank_image_is_unfamiliar():
    def network():
        return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 2))

    def strokes(count):
        """A lit row or column. In pixels, an empty image lies between all of them."""
        x, y = torch.zeros(count, 1, 8, 8), torch.arange(count) % 2
        x[torch.arange(count), 0, torch.randint(1, 7, (count,))] = 0.5 + torch.rand(count, 8)
        return x.where(y.view(-1, 1, 1, 1) == 0, x.mT), y

    fitted = degp.from_networks(network, rows := strokes(1000), num_members=2, verbose=False)
    degp.fit(*fitted, rows, epochs=3, progress=False)
    assert not any(name.startswith("inputs") for name in as_method(fitted[0]).record.familiarity)
    assert 0.01 < (familiarity(fitted, strokes(1000)[0]) < 0.05).float().mean() < 0.11
    assert familiarity(fitted, torch.cat([0 * rows[0][:1], 0.1 * rows[0][:20]])).max() < 0.05


@pytest.mark.parametrize("frozen", [False, True])
def test_a_blank_or_washed_out_image_is_unfamiliar_though_its_features_look_ordinary(frozen):
    def network():
        """It reads one corner only, which is black in every image."""
        return nn.Sequential(nn.ZeroPad2d((0, -7, 0, -7)), nn.Flatten(), nn.Linear(2, 4), nn.Linear(4, 2))

    x = torch.rand(300, 2, 8, 8) + torch.tensor([0.0, 3.0]).view(2, 1, 1)
    x[..., 0, 0] = torch.tensor([0.0, 3.0])
    data = x, torch.arange(300) % 2
    fitted = degp.from_networks(network() if frozen else network, data, num_members=2, seen=False, verbose=False)
    degp.fit(*fitted, data, epochs=1, progress=False)
    black = x[:1, :, :1, :1].expand(1, 2, 8, 8)
    assert (familiarity(fitted, torch.cat([x[:1], black, black.lerp(x[:1], 0.3)])) < 0.05).tolist() == [0, 1, 1]


def test_a_sequence_is_as_familiar_without_its_padding():
    class Strongest(nn.Linear):
        def forward(self, steps):
            return super().forward(steps.amax(1) - 100)

    steps = 100 + torch.randn(300, 6, 2)
    data = nn.functional.pad(steps, (0, 0, 0, 2)), steps[:, 0, 0]
    fitted = degp.from_networks(lambda: Strongest(2, 1), data, num_members=2, verbose=False)
    degp.fit(*fitted, data, epochs=1, progress=False)
    torch.testing.assert_close(familiarity(fitted, steps), familiarity(fitted, data[0]), atol=0.02, rtol=0)


def test_the_second_score_is_the_plain_distance_to_the_nearest_mean():
    rows = torch.randn(350, 40, dtype=torch.float64) * torch.logspace(-1, 1, 40)
    fitted = Familiarity().fit(rows[:300], None, rows[300:], nearest=True)
    distances = torch.cdist(rows[300:], cluster_means(rows[:300], 256)).amin(1) / fitted.novelty.length
    torch.testing.assert_close(fitted.scores[1], distances.square().sort().values)


def test_it_follows_a_prediction_to_another_device():
    degp.fit(*(fitted := pair("classes")), data("classes", 50), **QUICK)
    prediction = degp.predict(*fitted, torch.randn(5, 3))
    assert torch.equal(prediction.to("cpu").familiarity, prediction.familiarity)
