"""The paper's image networks, and a pretrained ResNet-18.

Each ``*_trunk`` maps images to features. With a linear layer on top it is a member; alone it is a
shared trunk, or the feature network of a Monte Carlo prior.
"""

import torch.nn.functional as F
from torch import Tensor, nn

LENET_MAPS, LENET_WIDTH = 64 * 6 * 6, 256
RESNET_FEATURES = 64
PRETRAINED_FEATURES = 512
PRETRAINED_REPOSITORY = "timm/resnet18.a1_in1k"


def lenet_convolutions(*, batch_norm: bool = True) -> nn.Sequential:
    """The convolutional part of the paper's widened LeNet-5, for 1×28×28 images."""

    def stage(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=padding, bias=not batch_norm)
        norm = [nn.BatchNorm2d(outputs)] if batch_norm else []
        # The paper has the ReLU first. The two commute, and this way it sees a quarter of the values.
        return [convolution, *norm, nn.MaxPool2d(2), nn.ReLU(inplace=True)]

    return nn.Sequential(*stage(1, 32, 1), *stage(32, 64, 0), nn.Flatten())


def lenet(num_classes: int = 10) -> nn.Sequential:
    hidden = nn.Linear(LENET_MAPS, LENET_WIDTH)
    return nn.Sequential(lenet_convolutions(), hidden, nn.ReLU(inplace=True), nn.Linear(LENET_WIDTH, num_classes))


def light_lenet_trunk() -> nn.Sequential:
    """The prior network for Fashion-MNIST: the LeNet up to its last hidden layer, without batch norm."""
    hidden = nn.Linear(LENET_MAPS, LENET_WIDTH)
    return nn.Sequential(lenet_convolutions(batch_norm=False), hidden, nn.ReLU(inplace=True))


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions around He et al.'s parameter-free shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, self.new_channels = stride, outputs - inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.stride > 1:
            shortcut = F.pad(x[..., :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.new_channels))
        return (self.body(x) + shortcut).relu_()


def _block_shapes(depth: int, width: int) -> list[tuple[int, int, int]]:
    """Each block's input channels, output channels and stride."""
    if depth < 8 or (depth - 2) % 6:
        raise ValueError(f"Expected a ResNet depth of 6k + 2, such as 20, 56 or 110, got {depth}.")
    outputs = [width * factor for factor in (1, 2, 4) for _ in range((depth - 2) // 6)]
    return [(a, b, b // a) for a, b in zip([width, *outputs], outputs, strict=False)]


def resnet_trunk(depth: int = 20) -> nn.Sequential:
    """The CIFAR ResNet of He et al. (2016), up to its average pooling."""
    blocks = [ResidualBlock(*shape) for shape in _block_shapes(depth, 16)]
    stem = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    trunk = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for module in trunk.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return trunk


def resnet(depth: int = 20, num_classes: int = 10) -> nn.Sequential:
    return nn.Sequential(resnet_trunk(depth), nn.Linear(RESNET_FEATURES, num_classes))


def light_resnet_trunk(depth: int = 20) -> nn.Sequential:
    """The paper's prior network: the ResNet's convolutions, without batch norm or shortcuts."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(inplace=True)]
    for inputs, outputs, stride in _block_shapes(depth, 16):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(inplace=True)]
        layers += [nn.Conv2d(outputs, outputs, 3, 1, 1), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def pretrained_trunk(resolution: int, weights: str = "") -> nn.Sequential:
    """An ImageNet ResNet-18 that first resizes its images, which should have ImageNet's normalisation.

    Args:
        resolution: The side of the images that the network sees.
        weights: A safetensors file. By default, Wightman et al.'s (2021) weights from Hugging Face.
    """
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    network = resnet18()
    network.load_state_dict(load_file(weights or hf_hub_download(PRETRAINED_REPOSITORY, "model.safetensors")))
    network.fc = nn.Identity()
    return nn.Sequential(nn.Upsample(resolution, mode="bilinear"), network)
