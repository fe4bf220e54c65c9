import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp import BlendSampler, ShuffleSampler, TokenBlendSampler


def test_blends_follow_the_images_normalisation():
    x, shift, scale = torch.rand(8, 3, 6, 6), torch.tensor([1.0, -2.0, 0.0]).view(3, 1, 1), 3.0
    x[0, :, 0, 0] = 0
    results = []
    for sampler, images in ((BlendSampler(5, 0.0), x), (BlendSampler(5), scale * x + shift)):
        torch.manual_seed(0)
        results.append(sampler(images))
    assert 0 <= results[0].min() < results[0].max() <= 1
    torch.testing.assert_close(scale * results[0] + shift, results[1])


def test_the_other_tensors_of_a_row_come_along():
    points = BlendSampler(5)({"age": torch.arange(8.0), "image": torch.rand(8, 1, 4, 4)})
    assert points["image"].shape == (5, 1, 4, 4) and torch.isin(points["age"], torch.arange(8.0)).all()


@given(st.lists(st.integers(2, 9), min_size=1, max_size=12), st.sampled_from(["attention_mask", "padding_mask", None]))
def test_blended_tokens_keep_their_marks_padding_and_positions(lengths, mask):
    lengths, places = torch.tensor(lengths).unsqueeze(-1), torch.arange(9)
    tokens = (100 * (1 + torch.arange(len(lengths))).unsqueeze(-1) + places) * (places < lengths)
    tokens = tokens.masked_fill(places == 0, 1).masked_fill(places == lengths - 1, 2)
    if mask is None:
        blends = TokenBlendSampler(20, padding_index=0)(tokens)
    else:
        points = TokenBlendSampler(20)({mask: (tokens > 0) ^ (mask == "padding_mask"), "ids": tokens})
        blends = points["ids"]
        assert torch.equal(points[mask], (blends > 0) ^ (mask == "padding_mask"))
    assert torch.equal(blends == 1, (places == 0).expand(20, -1))
    assert torch.equal(blends == 2, places == (blends > 0).sum(1, keepdim=True) - 1)
    assert (blends % 100 == places)[blends > 2].all()


def test_rows_are_mixed_and_values_keep_their_column():
    x = 100 * torch.arange(30).unsqueeze(-1) + torch.arange(12)
    for points in (TokenBlendSampler(40)(x), ShuffleSampler(40)(x.float())):
        assert (points % 100 == torch.arange(12)).all()
        assert ((points // 100).float().std(1) > 0).float().mean() > 0.7
    assert ShuffleSampler(200, stretch=3.0)(x.float()).max() > x.max()


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: BlendSampler(2)(torch.rand(4, 9)), "n×channels"),
        (lambda: BlendSampler(2, [0.0, 0.0])(torch.rand(4, 3, 2, 2)), "1 or 3 values"),
        (lambda: TokenBlendSampler(2)(torch.rand(4, 9)), "integer tokens"),
        (lambda: TokenBlendSampler(2, key="ids")({"words": torch.ones(4, 9).long()}), "under 'ids'"),
        (lambda: ShuffleSampler(2, stretch=0.5), "at least 1"),
        (lambda: BlendSampler(0), "num_points"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
