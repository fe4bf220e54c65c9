"""torchvision's models, data sets and transforms, in each of the roles that they can take."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gpytorch_degp as degp
from gpytorch_degp import FeatureKernel

torchvision = pytest.importorskip("torchvision")
models, v2 = torchvision.models, pytest.importorskip("torchvision.transforms.v2")

SHAPE, CLASSES = (3, 32, 32), 3
# Between them: batch, layer and no norm, dropout, stochastic depth, attention, and views of feature maps.
NETWORKS = {
    "resnet": partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]),
    "shufflenet": partial(models.ShuffleNetV2, [1, 1, 1], [8, 8, 16, 16, 32]),
    "squeezenet": models.squeezenet1_1,
    "convnext": partial(models.ConvNeXt, [models.convnext.CNBlockConfig(8, None, 2)], 0.2),
    "vit": partial(models.VisionTransformer, 32, 8, 1, 2, 16, 16, dropout=0.1),
}


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten())


@pytest.mark.parametrize("role", ["member", "trunk"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_model_as_member_trunk_and_prior(name, role):
    network = partial(NETWORKS[name], num_classes=CLASSES)
    if role == "member":
        ensemble, prior = (
            degp.Ensemble(network, 2),
            degp.MonteCarloNNGPKernel(network, num_samples=1, input_shape=SHAPE),
        )
    else:
        ensemble = degp.MultiHeadEnsemble(network(), partial(nn.Linear, CLASSES, CLASSES), 2)
        prior = FeatureKernel(degp.NNGPKernel(1), ensemble.trunk, input_shape=SHAPE)
    sampler = degp.DatasetSampler(torch.randn(4, *SHAPE), num_points=1)
    model = degp.DeepEnsembleGP(ensemble, prior, measurement_sampler=sampler)
    likelihood, x, y = degp.TemperedSoftmaxLikelihood(CLASSES), torch.randn(3, *SHAPE), torch.arange(3)
    first_prior, first_members = copy.deepcopy(prior.state_dict()), copy.deepcopy(list(ensemble.parameters()))
    degp.fit(model, likelihood, (x, y), epochs=1, kl_weight=0.1, progress=False)

    assert not all(map(torch.equal, ensemble.parameters(), first_members))
    torch.testing.assert_close(prior.state_dict(), first_prior, rtol=0, atol=0)
    together, alone = (degp.predict(model.train(), likelihood, rows).probs for rows in (x, x[:1]))
    torch.testing.assert_close(together[:1], alone, atol=1e-4, rtol=0)


def test_auxiliary_outputs_are_left_out():
    class WithAuxiliary(nn.Linear):
        def forward(self, x):
            return models.GoogLeNetOutputs(super().forward(x), x, x)

    ensemble, x = degp.Ensemble(partial(WithAuxiliary, 2, CLASSES), 2), torch.randn(4, 2)
    torch.testing.assert_close(ensemble(x)[0], ensemble.members[0](x).logits)


def test_image_folders_with_augmentation_and_unlabelled_images(tmp_path):
    random = np.random.default_rng(0)
    for folder, channels in (("train/red", [0]), ("train/green", [1]), ("other/blue", [2])):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(8):
            pixels = random.integers(0, 50, SHAPE, dtype=np.uint8)
            pixels[channels] += 200
            torchvision.io.write_png(torch.from_numpy(pixels), str(tmp_path / folder / f"{number}.png"))
    to_tensor = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    augment = v2.Compose([v2.RandomCrop(32, padding=2), v2.RandomHorizontalFlip(), to_tensor])
    images = torchvision.datasets.ImageFolder
    train, other = images(tmp_path / "train", augment), images(tmp_path / "other", to_tensor)

    ensemble = degp.Ensemble(lambda: nn.Sequential(small_cnn(), nn.Linear(256, 2)), 3)
    prior = degp.MonteCarloNNGPKernel(small_cnn, num_samples=2, input_shape=SHAPE)
    model = degp.DeepEnsembleGP(ensemble, prior, measurement_sampler=degp.DatasetSampler(other, num_points=2))
    likelihood = degp.TemperedSoftmaxLikelihood(2)
    loader = DataLoader(train, batch_size=5, shuffle=True)  # Its last batch has one image.
    degp.fit(model, likelihood, loader, epochs=10, kl_weight=0.01, progress=False, seed=0)

    assert (
        degp.predict(model, likelihood, images(tmp_path / "train", to_tensor)).probs.argmax(-1).tolist()
        == train.targets
    )
    assert model.variational_strategy.measurement_points[1:, 2].mean() > 0.7  # The extra images are blue.
    assert ensemble.members[0][0][1].num_batches_tracked == 30  # Neither they nor the single image count.


@pytest.mark.parametrize("frozen", [True, False])
def test_only_a_frozen_trunk_keeps_its_statistics(frozen):
    ensemble = degp.MultiHeadEnsemble(small_cnn().requires_grad_(not frozen), partial(nn.Linear, 256, 2), 2)
    x = torch.randn(4, *SHAPE)
    assert torch.equal(ensemble(x), ensemble(x)) == frozen
    assert (ensemble.trunk[1].num_batches_tracked == 0) == frozen
    assert all(module.training for module in ensemble.modules())


class ViewsItsFeatureMaps(nn.Sequential):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


@pytest.mark.parametrize(
    "member", [lambda: ViewsItsFeatureMaps(*small_cnn()[:4]), lambda: small_cnn()[:3].append(nn.Flatten())]
)
def test_the_channels_last_layout_changes_no_result(member):
    ensemble, x = degp.Ensemble(member, 2), torch.randn(4, *SHAPE)
    twin = copy.deepcopy(ensemble)
    twin.channels_last = False
    for _ in range(2):
        torch.manual_seed(1)
        outputs = ensemble(x)
        torch.manual_seed(1)
        torch.testing.assert_close(outputs, twin(x))
        torch.testing.assert_close(ensemble.state_dict(), twin.state_dict())


def test_images_reach_the_members_channels_last_and_real_errors_come_through():
    ensemble, layouts = degp.Ensemble(small_cnn, 2), []
    ensemble.members[0][1].register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].stride(1)))
    with pytest.raises(RuntimeError, match="3 channels"):
        ensemble(torch.randn(4, 2, 32, 32))
    ensemble(torch.randn(4, *SHAPE))
    assert layouts == [1]
