import pytest
import torch
from torch import nn

from gpytorch_degp._internal.layout import ChannelsLast


class ViewsInTraining(nn.Conv2d):
    def forward(self, x):
        maps = super().forward(x)
        return maps.view(len(x), -1) if self.training else maps.flatten(1)


def test_a_network_that_takes_a_view_only_in_one_mode_works_in_both():
    network, layout, x = ViewsInTraining(3, 4, 3), ChannelsLast(), torch.randn(2, 3, 8, 8)
    for training in (False, False, True, True):
        torch.testing.assert_close(layout(network.train(training), x, network), network(x))


def test_running_out_of_memory_is_not_taken_for_a_refusal_of_the_layout():
    strides = []

    def function(images):
        strides.append(images.stride(1))
        if len(strides) == 1:
            raise torch.OutOfMemoryError
        return images

    layout, x = ChannelsLast(), torch.randn(2, 3, 8, 8)
    with pytest.raises(torch.OutOfMemoryError):
        layout(function, x, nn.Identity())
    layout(function, x, nn.Identity())
    assert strides == [1, 1]
