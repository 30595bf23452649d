"""PointNet++'s pyramid and blocks, against brute force."""

import numpy as np
import pytest
import torch
from helpers import assert_matches, batch_of

from kpconv import Config
from kpconv.errors import SettingsError
from kpconv.nn.pointnet import Interpolate
from kpconv.specs import BLOCKS, parse_blocks

CONFIG = Config(network="pointnet2_msg", classes=list("ab"), cell_size=0.04)


@pytest.fixture(scope="module")
def batch():
    rng = np.random.default_rng(0)
    return batch_of([rng.random((size, 3)) * [1, 1, 0.1] for size in (900, 1, 37)], CONFIG)


def distances(batch, query_level, support_level):
    """Infinite between items."""
    levels = query_level, support_level
    apart = (batch.members(query_level).T.float() @ batch.members(support_level).float()) == 0
    return torch.cdist(*(batch.points[n].double() for n in levels)).masked_fill(apart, torch.inf)


def test_each_level_is_a_quarter_of_the_last_and_never_empty(batch):
    assert [n.tolist() for n in batch.lengths] == [
        [900, 1, 37],
        [225, 1, 10],
        [57, 1, 3],
        [15, 1, 1],
        [4, 1, 1],
    ]


@pytest.mark.parametrize("level", range(4))
def test_a_ball_gives_all_its_points_or_an_even_choice_of_them(batch, level):
    balls, gaps = BLOCKS["abstraction_msg"].balls, distances(batch, level + 1, level)
    for ball, table in zip(
        balls, batch.pools[level].split([b.members for b in balls], 1), strict=True
    ):
        radius = ball.scale * CONFIG.conv_radius * CONFIG.cell_at(level)
        for row, gap in zip(table.tolist(), gaps, strict=True):
            inside = gap.argsort()[: (gap <= radius).sum()].tolist()
            ranks = sorted(map(inside.index, set(row)))
            assert len(ranks) == min(ball.members, len(inside))
            assert np.diff([*ranks, len(inside)]).max() <= np.ceil(len(inside) / ball.members)


@pytest.mark.parametrize("level", range(1, 5))
def test_interpolation_weighs_the_three_nearest_by_inverse_squared_distance(batch, level):
    x = torch.randn(len(batch.points[level]), 5, generator=torch.Generator().manual_seed(0))
    gaps, nearest = distances(batch, level - 1, level).topk(3, largest=False)
    weights = (1 / gaps.clamp(min=1e-7) ** 2).float()
    expected = (x[nearest] * weights[..., None]).sum(dim=1) / weights.sum(dim=1, keepdim=True)
    spec = parse_blocks(*["abstraction"] * level, "interpolate")[-1]
    assert_matches(Interpolate(spec, 5, 5, CONFIG)(x, batch, expected[:, :0]), expected)


def test_its_blocks_cannot_be_mixed_with_convolutions():
    with pytest.raises(SettingsError, match="different pyramids"):
        Config(architecture="simple,abstraction,interpolate")
