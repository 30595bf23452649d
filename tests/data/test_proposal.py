"""What is proposed for a scan from the ground, and what stays as it is for others."""

import numpy as np
import pytest

from kpconv import Cloud, Config, prepare, write_cloud
from kpconv.data import proposal
from kpconv.datasets.registry import dataset_for

PLAIN, STRONG = ((0.9, 1.1), 1, 0, 0), ((0.7, 1.4), 0.2, 0.4, 0.7)


def proposed(path, **settings):
    return dataset_for(config := Config(train_data=path, **settings)).propose(config)


def augmentation(config):
    return config.augment_scale, config.augment_density, config.augment_lines, config.augment_mix


def write_wall(path, thins):
    """A road and a wall, 100 m long. A scanner at one end sees less and less of them."""
    rng, count = np.random.default_rng(0), 60_000
    along = 100 * rng.random(count) ** (5 if thins else 1)
    across, is_wall = rng.uniform(0, 20, count), rng.random(count) < 0.5
    xyz = np.column_stack([along, across * ~is_wall, across * is_wall])
    fields = {"label": 1 + is_wall, "house": is_wall * (1 + along // 20).astype(int)}
    write_cloud(path, Cloud(xyz, fields))
    return path


def test_only_a_scan_that_thins_with_range_gets_stronger_augmentation(tmp_path):
    street = proposed(write_wall(tmp_path / "street.ply", thins=True))
    assert (augmentation(street), street.network) == (STRONG, "kpconvd_local")
    assert street.augment_noise == pytest.approx(0.075 * street.cell_size, rel=0.2)
    even = proposed(write_wall(tmp_path / "even.ply", thins=False))
    assert (augmentation(even), even.augment_noise) == (PLAIN, 0.001)
    assert even.network == "kpconvd_context"


def test_a_long_street_keeps_the_wide_network_and_is_not_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr(proposal, "_SHORT_STREET", 50_000)
    street = proposed(write_wall(tmp_path / "street.ply", thins=True))
    assert (augmentation(street), street.network) == ((*STRONG[:3], 0), "kpconvd_context")


@pytest.mark.parametrize(
    ("given", "network"),
    [({"width": 16}, "kpconvd_local"), ({"neighbor_limits": [20] * 5}, "kpconvd_context")],
)
def test_a_size_that_is_given_shapes_the_network_that_it_fits(tmp_path, given, network):
    street = proposed(write_wall(tmp_path / "street.ply", thins=True), **given)
    assert street.model_dump(include={"network", *given}) == {"network": network, **given}


def test_naming_the_proposed_network_changes_nothing(tmp_path):
    path = write_wall(tmp_path / "street.ply", thins=True)
    assert proposed(path, network="kpconvd_local").model_dump() == proposed(path).model_dump()


def test_a_transform_of_ones_own_is_not_joined_by_ours(tmp_path):
    given = Config(train_data=write_wall(tmp_path / "street.ply", thins=True))
    config = prepare(given, transform=lambda crop, rng: crop)[0]
    assert (augmentation(config), config.network) == (PLAIN, "kpconvd_context")


def test_augmentation_that_is_given_stands_even_if_it_is_the_plain_default(tmp_path):
    path = write_wall(tmp_path / "street.ply", thins=True)
    assert augmentation(proposed(path, augment_scale=(0.9, 1.1))) == ((0.9, 1.1), *STRONG[1:])


@pytest.mark.parametrize(
    "settings",
    [
        {"instances": "house"},
        {"batch_fields": ["house"]},
        {"heads": {"offset": 3}},
        {"remember": 1},
        {"task": "part_segmentation"},
    ],
)
def test_other_runs_on_a_street_keep_the_plain_augmentation(tmp_path, settings):
    path = write_wall(tmp_path / "street.ply", thins=True)
    assert augmentation(proposed(path, **settings)) == PLAIN


@pytest.mark.parametrize(
    ("path", "cell_size", "wanted"),
    [
        ("streets/train", 0.4, STRONG),
        ("aerial/train/city_1.laz", 0.25, PLAIN),
        ("surveys/train/no_road_bridge.laz", 0.3, PLAIN),  # uneven, but sparse
    ],
)
def test_real_streets_are_told_from_airborne_tiles(real_data, path, cell_size, wanted):
    config = proposed(real_data / "data" / path)
    assert (config.cell_size, augmentation(config)) == (cell_size, wanted)
