"""The simulator's water, rock, bridges, clutter and faults, and its recipes."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.datasets.simulator.real_tiles import River, read_real_tile
from kpconv.datasets.simulator.recipe import EDITS, read_recipe
from kpconv.datasets.simulator.scene import (
    BRIDGE,
    GROUND,
    HIGH_NOISE,
    LOW_NOISE,
    OTHER,
    PYLON,
    WATER,
    WIRE,
    Scene,
)
from kpconv.datasets.simulator.training_tiles import make_tile, plan_tiles, read_source, write_tiles
from kpconv.errors import SettingsError

SEEDS = range(4)
RECIPE = """
sources: ["*.laz"]
pulses: 2000
lands: {town: [t*]}
kinds:
  ponds: {count: 2, land: town, edits: [add_pond], faults: [add_photon_noise], side: 50}
"""


def plain(side=120, density=2):
    """Bare ground at a height of 0."""
    count = side**2 * density
    xyz = np.random.default_rng(0).uniform(0, [side, side, 0], (count, 3))
    ones = np.ones(count, np.uint8)
    fields = {"return_number": ones, "number_of_returns": ones, "classification": GROUND * ones}
    return Cloud(xyz, fields)


def edited(seed, *edits, land=None):
    scene = Scene(plain() if land is None else land, np.random.default_rng(seed))
    for name in edits:
        EDITS[name](scene)
    return scene


@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_copes_with_a_small_sparse_town(edit):
    scene = edited(0, edit, land=simulate_survey(0, size=40, density=0.3))
    assert len(scene.xyz) == len(scene.codes) == len(scene.returns) > 0
    assert np.isfinite(scene.xyz).all()


@pytest.mark.parametrize(
    ("edit", "relief"), [("add_river", 0.5), ("add_pond", 0.5), ("add_sea", 2.5)]
)
def test_water_is_level_lies_below_the_land_and_loses_pulses(edit, relief):
    for seed in SEEDS:
        scene = edited(seed, edit)
        z = scene.xyz[scene.codes == WATER, 2]
        assert np.ptp(z) < relief
        assert z.mean() < -0.1
        assert len(scene.xyz) < len(plain())


def test_pits_are_ground_and_leave_most_of_the_land_where_it_was():
    for seed in SEEDS:
        scene = edited(seed, "add_pits")
        z = scene.xyz[:, 2]
        assert set(scene.codes) == {GROUND}
        assert -12.5 < z.min() < -1.4 and z.max() < 0.2 and np.median(z) == 0


def test_a_level_field_is_sunk_but_stays_ground_and_keeps_its_pulses():
    for seed in SEEDS:
        scene = edited(seed, "add_level_field")
        assert set(scene.codes) == {GROUND}
        assert len(scene.xyz) >= len(plain())
        assert (scene.xyz[:, 2] < -0.08).mean() > 0.02


@pytest.mark.parametrize("edit", ["add_sea_cliff", "add_islet", "add_rock_face", "add_ridge"])
def test_rock_is_steep_and_is_ground(edit):
    for seed in SEEDS:
        scene = edited(seed, edit)
        assert set(scene.codes) <= {GROUND, WATER}
        ground = scene.xyz[scene.codes == GROUND]
        around = KDTree(ground[:, :2]).query(ground[:, :2], 12)[1]
        assert np.quantile(np.ptp(ground[around, 2], axis=1), 0.99) > 1.2


@pytest.mark.parametrize("edit", ["add_river_bridge", "add_long_bridge", "add_viaduct"])
def test_a_deck_meets_the_ground_and_spans_what_is_lower(edit):
    meets_ground = []
    for seed in SEEDS:
        scene = edited(seed, edit, land=plain(side=200, density=1))
        deck = scene.xyz[scene.codes == BRIDGE]
        land = scene.xyz[np.isin(scene.codes, (GROUND, WATER))]
        distances, rows = KDTree(land[:, :2]).query(deck[:, :2], 8)
        clearance = deck[:, 2:] - land[rows, 2]
        assert clearance.max() > 1
        meets_ground.append(((np.abs(clearance) < 0.2) & (distances < 2)).any())
    assert sum(meets_ground) >= 3  # The tile's edges may cut off both ends.


@pytest.mark.parametrize("edit", ["add_vehicles", "add_fences"])
def test_clutter_stands_low_on_the_ground(edit):
    scene = edited(0, edit, land=plain(side=60, density=10))
    heights = scene.xyz[scene.codes == OTHER, 2]
    assert len(heights) > 50
    assert 0.1 < heights.min() < heights.max() < 4
    assert not scene.xyz[scene.codes == GROUND, 2].any()


def test_wires_can_have_single_returns_over_trees_that_have_several():
    town = simulate_survey(0, size=120, density=2)
    scene = edited(1, "add_power_corridor", "give_wires_single_returns", land=town)
    is_line = np.isin(scene.codes, (WIRE, PYLON))
    assert is_line.sum() > 100
    assert (scene.returns[is_line, 1] == 1).mean() > 0.65
    assert (scene.returns[~is_line, 1] > 1).any()


def test_a_cloud_is_a_sheet_of_high_noise():
    for seed in SEEDS:
        scene = edited(seed, "add_cloud")
        z = scene.xyz[scene.codes == HIGH_NOISE, 2]
        assert z.min() > 20
        assert z.std() < 15


def test_photon_noise_is_labelled_only_where_it_is_clear_of_the_ground():
    scene = edited(0, "add_photon_noise")
    assert scene.xyz[scene.codes == LOW_NOISE, 2].max() < -0.4
    assert scene.xyz[scene.codes == HIGH_NOISE, 2].min() > 0.4


def test_both_of_two_misaligned_strips_are_ground():
    scene = edited(0, "misalign_strips")
    assert set(scene.codes) == {GROUND}
    z = scene.xyz[:, 2]
    neighbor = KDTree(scene.xy).query(scene.xy, 2)[1][:, 1]
    assert (np.abs(z - z[neighbor]) > 0.14).mean() > 0.05


def test_blurred_positions_make_a_slope_rougher_than_level_ground():
    roughness = []
    for slope in (0, 2):
        land = plain()
        land.xyz[:, 2] = slope * land.xyz[:, 0]
        x, _, z = edited(0, "blur_positions", land=land).xyz.T
        roughness.append((z - slope * x).std())
    assert 0.02 < roughness[0] < roughness[1] / 2


def test_ground_along_a_river_may_be_water(tmp_path):
    write_cloud(tmp_path / "a.laz", plain(side=40))
    river = River(course=[(0, 20), (40, 20)], half_width=5)
    cloud = read_real_tile(tmp_path / "a.laz", False, river).cloud
    off_course = np.abs(cloud.xyz[:, 1] - 20)
    assert set(cloud.fields["classification"][off_course < 4.8]) == {72}
    assert set(cloud.fields["classification"][off_course > 5.2]) == {GROUND}


def test_writing_tiles_resumes_and_gives_the_same_tiles(tmp_path):
    write_cloud(tmp_path / "town.laz", plain(side=40))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    recipe = read_recipe(tmp_path / "recipe.yaml")
    _, kept, lost = write_tiles(recipe, tmp_path, tmp_path / "tiles", workers=1)
    written, before = kept.stat().st_mtime_ns, read_cloud(lost)
    assert HIGH_NOISE in before.fields["classification"]
    lost.unlink()
    write_tiles(recipe, tmp_path, tmp_path / "tiles", workers=1)
    assert kept.stat().st_mtime_ns == written
    np.testing.assert_array_equal(read_cloud(lost).xyz, before.xyz)


def test_tiles_of_one_land_lie_at_different_heights(tmp_path):
    write_cloud(tmp_path / "town.laz", plain(side=40))
    (tmp_path / "recipe.yaml").write_text(
        RECIPE.replace("2, land: town, edits: [add_pond]", "6, land: town")
    )
    recipe = read_recipe(tmp_path / "recipe.yaml")
    real, *planned = plan_tiles(recipe, tmp_path)
    source = read_source(recipe, real.source)
    heights = [np.median(make_tile(recipe, tile, source).xyz[:, 2]) for tile in planned]
    assert np.ptp(heights) > 3


@pytest.mark.parametrize(("right", "wrong"), [("add_pond", "add_pool"), ("land: town", "land: x")])
def test_a_recipe_with_an_unknown_name_is_refused(tmp_path, right, wrong):
    (tmp_path / "recipe.yaml").write_text(RECIPE.replace(right, wrong))
    with pytest.raises(SettingsError, match=wrong.split()[-1]):
        read_recipe(tmp_path / "recipe.yaml")


def test_the_built_in_models_recipe_is_valid():
    recipe = read_recipe(Path(__file__).parents[2] / "train_scripts/asprs_tiles.yaml")
    assert all("/train/" in source for source in recipe.sources)
