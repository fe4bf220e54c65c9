import copy
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.ensembles import feature_cache
from gpytorch_degp.recipes.remoteness import Remoteness
from test.helpers import assert_same_state
from test.recipes.helpers import build, mlp, train

pytestmark = pytest.mark.filterwarnings("ignore:The networks already fit")


def cnn():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.output, self.embedding = nn.Linear(8, 3), nn.Embedding(30, 8, padding_idx=0)

    def forward(self, input_ids, attention_mask=None):
        mask = input_ids != 0 if attention_mask is None else attention_mask
        return self.output((self.embedding(input_ids) * mask.unsqueeze(-1)).sum(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.output = nn.GRU(2, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x, lengths):
        return self.output(self.gru(x)[0][torch.arange(len(x)), lengths - 1]).log_softmax(-1)


def classes(kind, n=240):
    y = torch.arange(n) % 3
    if kind in ("text", "tokens"):
        mask = torch.arange(6) < torch.randint(3, 7, (n, 1))
        ids = (1 + 9 * y[:, None] + torch.randint(9, (n, 6))) * mask
        return Text, (ids if kind == "tokens" else {"input_ids": ids, "attention_mask": mask.long()}, y)
    shape = {"images": (2, 6, 6), "sequences": (5, 2), "vectors": (4,)}[kind]
    centres = 2 * torch.randn(3, *shape, generator=torch.Generator().manual_seed(1))
    x = centres[y] + 0.4 * torch.randn(n, *shape)
    if kind == "sequences":
        return Recurrent, ((x, torch.randint(4, 6, (n,))), y)
    return cnn if kind == "images" else mlp, (x, y)


@pytest.mark.parametrize(
    "kind, sampler",
    [
        ("images", degp.BlendSampler),
        ("text", degp.TokenBlendSampler),
        ("tokens", degp.TokenBlendSampler),
        ("sequences", degp.ShuffleSampler),
        ("vectors", degp.ShuffleSampler),
    ],
)
def test_a_factory_trains_in_one_run(kind, sampler, capsys):
    factory, data = classes(kind)
    model, likelihood = degp.from_networks(factory, data, num_members=3)
    shown = capsys.readouterr().out
    assert all(
        word in shown for word in (kind.replace("tokens", "text"), sampler.__name__, "kl_weight", "500", "0.002")
    )
    epochs = []
    degp.fit(model, likelihood, data, epochs=12, progress=False, callback=lambda history: epochs.append(len(history)))
    assert epochs == list(range(1, 13))
    x, y = classes(kind)[1]
    assert metrics.accuracy(degp.predict(model, likelihood, x), y) > 0.9
    assert model.variational_strategy.record.calibrated and model.variational_strategy.variance_scale == 1


def test_new_cnns_take_the_kl_at_some_steps_with_its_weight_kept_and_resume_so(tmp_path):
    factory, data = classes("images", 16)
    options = dict(epochs=56, lr=1e-9, seed=0, progress=False)

    def built():
        torch.manual_seed(0)
        return build(factory, data, num_members=2)

    def kl_terms(pair, **more):
        return torch.tensor(degp.fit(*pair, data, **options, **more).terms["KL"])

    def stop(history):
        if len(history) == 53:
            raise KeyboardInterrupt

    terms, every = kl_terms(built()), built()
    every[0].kl_interval = 1
    assert terms[:50].all() and terms[50:].ne(0).tolist() == [True, False, False] * 2
    assert terms[50:].mean().item() == pytest.approx(kl_terms(every)[50:].mean().item(), rel=0.2)
    with pytest.raises(KeyboardInterrupt):
        kl_terms(built(), checkpoint=tmp_path / "run.pt", checkpoint_every=26, callback=stop)
    torch.testing.assert_close(kl_terms(built(), checkpoint=tmp_path / "run.pt"), terms)


@pytest.mark.parametrize("outputs, unit", [(1, 1e3), (2, 1e-3)])
def test_a_regression_in_any_unit(outputs, unit):
    x = torch.randn(1400, 4)
    y = unit * (50 + x[:, :outputs].sin() + 0.1 * torch.randn(1400, outputs)).squeeze(-1)
    x = 300 + 20 * x
    model, likelihood = build(lambda: mlp(outputs), (x[:1000], y[:1000]), num_members=4)
    assert "inputs and targets standardised" in model.choices.members
    degp.fit(model, likelihood, (x[:1000], y[:1000]), epochs=30, progress=False)
    near, far = (degp.predict(model, likelihood, rows) for rows in (x[1000:], x[1000:] + 200))
    assert (near.mean - y[1000:]).square().mean().sqrt() < 0.25 * unit
    z = ((near.mean - y[1000:]) / near.variance.sqrt()).abs()
    assert 0.8 < (z < 1.645).float().mean() < 0.97
    assert far.variance.mean() > 3 * near.variance.mean()


@pytest.mark.parametrize("y", [torch.rand(40, 3).round(), torch.arange(40) % 2], ids=["several", "one logit"])
def test_labels(y):
    data = torch.randn(40, 4), y
    model, likelihood = build(lambda: mlp(y[0].numel()), data, num_members=2)
    assert isinstance(likelihood, degp.MultiLabelLikelihood)
    degp.fit(model, likelihood, data, epochs=1, progress=False)


def test_trained_networks_are_copied_and_gain_uncertainty_away_from_the_data():
    _, (x, y) = classes("vectors")
    networks = [train(mlp(), x, y) for _ in range(4)]
    before = copy.deepcopy(networks)
    model, likelihood = build(networks, DataLoader(TensorDataset(x, y), 32, shuffle=True))
    assert model.variational_strategy.trained and "validation" not in model.fit_defaults
    torch.testing.assert_close(model.ensemble(x), torch.stack([network(x) for network in networks]))
    far = 6 * torch.randn(200, 4)
    first = degp.predict(model, likelihood, far).mutual_information.mean()
    degp.fit(model, likelihood, (x, y), progress=False)
    assert degp.predict(model, likelihood, far).mutual_information.mean() > 1.2 * first
    assert metrics.accuracy(degp.predict(model, likelihood, x), y) > 0.97
    for network, original in zip(networks, before, strict=True):
        assert_same_state(network, original)


@pytest.mark.parametrize("rank", [None, 2])
def test_one_trained_network_is_shared_and_frozen(rank):
    _, (x, y) = classes("images")
    network = train(cnn(), x, y)
    before = copy.deepcopy(network)
    model, likelihood = build(network, (x, y), num_members=4, adapter_rank=rank)
    torch.testing.assert_close(model.ensemble(x).mean(0), copy.deepcopy(network).eval()(x), rtol=0, atol=0.2)
    degp.fit(model, likelihood, (x, y), epochs=8, progress=False)
    assert_same_state(network, before)
    assert network.training and all(p.requires_grad for p in network.parameters())
    assert_same_state(model.ensemble.trunk.network[:-1], before[:-1])
    assert len(model.ensemble.adapters) == bool(rank) and all(a.up.any() for a in model.ensemble.adapters)
    near, far = (degp.predict(model, likelihood, rows) for rows in (classes("images")[1][0], 2 * torch.randn_like(x)))
    assert metrics.accuracy(near, y) > 0.97 and metrics.auroc(near.mutual_information, far.mutual_information) > 0.95

    rebuilt = build(cnn(), (x[:50], y[:50]), num_members=4, adapter_rank=rank)[0].eval()
    rebuilt.load_state_dict(model.state_dict())
    for other in (rebuilt, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(x).variance, model(x).variance)
    torch.testing.assert_close(
        degp.export(model, likelihood, x).module()(x[:7])[0], degp.predict(model, likelihood, x[:7]).probs
    )


def test_adapters_are_a_low_rank_change_of_the_weights():
    _, (x, y) = classes("images")
    network = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.Flatten(), nn.Linear(27, 5), nn.Tanh(), nn.Linear(5, 3))
    ensemble = build(network, (x, y), num_members=2, adapter_rank=2)[0].ensemble
    for layer, adapter in zip((network[0], network[2]), ensemble.adapters, strict=True):
        nn.init.normal_(adapter.up)
        layer.weight.data += (adapter.up[1].flatten(1) @ adapter.down[1].flatten(1)).view_as(layer.weight)
    torch.testing.assert_close(ensemble._adapted[1](x), network[:-1](x))
    in_float64 = ensemble.double()._adapted[1](x.double())
    assert in_float64.dtype == torch.float64
    torch.testing.assert_close(in_float64.float(), network[:-1](x))


def test_activation_checkpoints_leave_the_adapters_gradients_as_they_are():
    class Recomputing(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(lambda rows: self[1](self[0](rows)), x, use_reentrant=False))

    gradients, layers = [], list(mlp())
    for kind in (nn.Sequential, Recomputing):
        torch.manual_seed(0)
        ensemble = build(kind(*layers), (X, Y), num_members=3, adapter_rank=2)[0].ensemble
        nn.init.normal_(ensemble.adapters[0].up)
        gradients.append(torch.autograd.grad(ensemble(X).square().sum(), list(ensemble.adapters.parameters())))
    torch.testing.assert_close(*gradients)


def test_a_frozen_trunk_sees_each_row_once_until_its_weights_change():
    _, (x, y) = classes("vectors", 100)
    model, likelihood = build(mlp(), (x, y), num_members=2)
    trunk, rows = model.ensemble.trunk, []
    trunk.network[0].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    degp.fit(model, likelihood, (x, y), epochs=2, progress=False)
    assert rows == []
    trunk.network[0].weight.mul_(2)
    torch.testing.assert_close(trunk.cached(x), trunk(x))


def test_the_feature_cache_stays_within_its_size(monkeypatch):
    monkeypatch.setattr(feature_cache, "_MAX_BYTES", 100_000)
    cache, x = feature_cache.FeatureCache(), torch.randn(2000, 2)
    assert torch.equal(cache(torch.neg, x, None, by_position=False, share=1.0), -x)
    entries = cache._features
    assert entries and sys.getsizeof(entries) + sum(map(sys.getsizeof, [*entries, *entries.values()])) < 100_000


def test_autocast_does_not_reach_later_predictions():
    pair = build(nn.Sequential(mlp(8), nn.Tanh(), nn.Linear(8, 3)), (X, Y))
    expected = degp.predict(*copy.deepcopy(pair), 2 * X).probs
    with torch.autocast("cpu", torch.bfloat16):
        degp.predict(*pair, 2 * X)
    torch.testing.assert_close(degp.predict(*pair, 2 * X).probs, expected)


@pytest.mark.parametrize("kind", ["text", "sequences"])
def test_one_network_with_several_inputs_gets_a_new_last_layer(kind):
    factory, (x, y) = classes(kind)
    data = x, 10 * y.float()
    model, likelihood = build(factory(), data, num_members=3, num_outputs=1)
    degp.fit(model, likelihood, data, epochs=20, progress=False)
    assert (degp.predict(model, likelihood, x).mean - data[1]).std() < 0.6 * data[1].std()


X, Y = torch.linspace(-1, 1, 160).view(40, 4), torch.arange(40) % 3


@pytest.mark.parametrize(
    "networks, y, options, cause",
    [
        ([mlp(3), mlp(4)], Y, {}, "same output size"),
        ([mlp(2), mlp(2)], Y, {}, "labels go up to 2.*have 2"),
        (mlp(1), Y, {}, "task='regression'"),
        (mlp(3), Y + 0.5, {}, "1 target.*have 3"),
        ([mlp(2), mlp(2)], X[:, :3], {}, "3 target.*have 2"),
        (mlp(3), Y - 1, {}, "labels 0, 1, 2"),
        ([nn.Sequential(mlp(), nn.Softmax(-1)) for _ in range(2)], Y, {}, "probabilities"),
        (nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Tanh()), Y, {}, "last layer.*'0.2'"),
        (nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 4), nn.Flatten()), Y, {}, "last layer.*calls none"),
        (nn.Linear(4, 3), Y, dict(adapter_rank=2), "to put adapters on"),
        ([mlp(), mlp()], Y, dict(num_members=3), "num_members=3"),
        ([mlp(), mlp()], Y, dict(adapter_rank=2), "single trained network"),
        (mlp(), Y, dict(num_members=1), "at least 2"),
        (mlp(), Y, dict(task="ranking"), "task to be one of"),
        (mlp(), Y[:5], {}, "one target for each input"),
    ],
)
def test_bad_input_is_named_and_changes_no_network(networks, y, options, cause):
    whole = nn.ModuleList(networks if isinstance(networks, list) else [networks])
    before = copy.deepcopy(whole)
    with pytest.raises(ValueError, match=cause):
        build(networks, (X, y), **options)
    assert_same_state(whole, before)
    assert all(m.training and not m._forward_hooks for m in whole.modules())
    assert all(p.requires_grad for p in whole.parameters())


@pytest.mark.parametrize("networks", ["resnet", [], [mlp], degp.Ensemble(mlp, 2)])
def test_what_is_no_network_is_refused(networks):
    with pytest.raises(TypeError, match="Expected"):
        build(networks, (X, Y))


def test_a_last_layer_for_other_classes_gets_a_warning():
    with pytest.warns(UserWarning, match="num_outputs"):
        build(mlp(100), (X, Y))


def test_a_transformer_and_a_resnet_are_split_at_their_last_layers():
    transformers, torchvision = pytest.importorskip("transformers"), pytest.importorskip("torchvision")
    sizes = dict(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, num_labels=3))
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, num_classes=3)
    for network, data, layer, rank in (
        (bert, classes("text", 12)[1], "classifier", 2),
        (resnet, (torch.randn(12, 3, 8, 8), Y[:12]), "fc", None),
    ):
        model, likelihood = build(network, data, num_members=2, adapter_rank=rank)
        assert model.choices.members.endswith(layer)
        degp.fit(model, likelihood, data, epochs=2, progress=False)
        assert all(adapter.up.any() for adapter in model.ensemble.adapters)
        assert degp.predict(model, likelihood, data[0]).mutual_information.isfinite().all()


def test_remoteness_damps_the_directions_in_which_a_class_varies():
    labels = torch.arange(300) % 2
    features = torch.randn(300, 3).double() * torch.tensor([3.0, 1.0, 0.1]) + 9 * labels.unsqueeze(-1)
    residuals = features - torch.stack([features[labels == label].mean(0) for label in (0, 1)])[labels]
    covariance, identity = residuals.T @ residuals, torch.eye(3).double()
    remoteness = Remoteness(features, labels)
    damping = identity - remoteness.directions @ remoteness.directions.T
    torch.testing.assert_close(damping @ damping, (identity + covariance / (2 * covariance.diag().mean())).inverse())
    assert remoteness(features).median() < 0.3 and remoteness(features + 4).min() > 1.9


@pytest.mark.parametrize("single", [False, True])
def test_a_rebuilt_model_resumes_from_its_checkpoint(single, tmp_path):
    def run(**options):
        torch.manual_seed(0)
        data = 50 + 30 * X, Y
        model, likelihood = build(mlp() if single else mlp, data, num_members=2)
        degp.fit(model, likelihood, data, epochs=3, seed=0, progress=False, **options)
        return model

    def interrupt(history):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run.pt", callback=interrupt)
    assert_same_state(run(checkpoint=tmp_path / "run.pt"), run())


def test_scripted_networks_are_copied_and_trained():
    data = torch.randn(40, 4), torch.arange(40) % 3
    networks = [torch.jit.script(mlp()) for _ in range(2)]
    before = copy.deepcopy(networks[0].state_dict())
    model, likelihood = build(networks, data)
    degp.fit(model, likelihood, data, epochs=1, progress=False)
    torch.testing.assert_close(networks[0].state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(model.ensemble.members[0].state_dict()["0.weight"], before["0.weight"])
