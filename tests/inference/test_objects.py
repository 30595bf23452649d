"""Whole objects are judged by their rims. The model's answers are made up here."""

import numpy as np
import pytest
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.data.cells import rows_of
from kpconv.data.labels import class_codes, classes_of
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.geometry.components import components
from kpconv.inference import objects
from kpconv.inference.engine import Engine
from kpconv.inference.labelling import CellResults
from kpconv.model.loading import load_checkpoint

XY = np.stack(np.meshgrid(*[np.arange(0.45, 300, 0.9)] * 2), axis=2).reshape(-1, 2)


def square(side, middle=(150, 150)):
    return (np.abs(XY - middle) < side / 2).all(axis=1)


def judged(z, codes, confidence, kept=slice(None), model="asprs", runner_up=1):
    """The codes afterwards. The model's doubt all goes to the code `runner_up`."""
    config = load_checkpoint(model).config.replace(features=["one"], check_up=False)
    xyz = np.c_[XY, z + 0 * XY[:, 0]][kept]
    cells, _ = subsample_source(Source.of_cloud(Cloud(xyz)), config, labelled=False)
    classes, sureness = np.zeros(len(cells), np.int16), np.zeros(len(cells), np.float32)
    classes[cells.point_cells] = classes_of(codes[kept], config)
    sureness[cells.point_cells] = np.broadcast_to(confidence, len(XY))[kept]
    is_chosen = np.arange(len(config.classes)) == classes[:, None]
    rest = (1 - sureness[:, None]) * (class_codes(config) == runner_up)
    results = CellResults(classes, sureness, is_chosen * sureness[:, None] + rest)
    objects.judge_objects(cells, results, config)
    np.testing.assert_allclose(results.votes[np.arange(len(cells)), results.classes], sureness)
    return class_codes(config)[results.classes][cells.point_cells]


@pytest.mark.parametrize("model", ["asprs", "aerial"])
def test_an_island_of_ground_on_a_roof_joins_the_roof(model):
    roof, island = square(100), square(30)
    codes = np.where(roof & ~island, 6, 2)
    found = judged(8 * roof, codes, np.where(island, 0.8, 0.95), model=model)
    np.testing.assert_array_equal(found, np.where(roof, 6, 2))


@pytest.mark.parametrize("code", [2, 9])
@pytest.mark.parametrize(("side", "confidence"), [(150, 0.8), (30, 0.98)], ids=["wide", "sure"])
def test_a_roof_outweighs_an_island_that_its_rim_cannot_outvote(side, confidence, code):
    roof, island = square(270), square(side)
    codes = np.select([island, roof], [code, 6], 2)
    found = judged(8 * roof, codes, np.where(island, confidence, 0.99))
    np.testing.assert_array_equal(found, np.where(roof, 6, 2))


def test_a_hilltop_stays_ground_beside_a_roof_that_is_flush_with_it():
    roof, hill = square(100, (100, 150)), XY[:, 0] > 150
    codes = np.where(roof, 6, 2)
    np.testing.assert_array_equal(judged(8 * (roof | hill), codes, 0.98), codes)


def test_a_deck_stays_a_bridge_beside_a_roof_that_is_flush_with_it():
    roof, deck = square(100, (100, 150)), square(20, (160, 150))
    codes = np.select([roof, deck], [6, 17], 2)
    np.testing.assert_array_equal(judged(8 * (roof | deck), codes, 0.99), codes)


def test_a_roof_reaches_as_far_in_small_batches(monkeypatch):
    codes = np.where(XY[:, 0] < 60, 6, 2)
    confidence = np.where(codes == 6, 0.99, 0.51)
    whole = judged(8, codes, confidence)
    assert 170 < XY[whole == 6, 0].max() < 200
    monkeypatch.setattr(objects, "_PIECES_AT_ONCE", 500)
    np.testing.assert_array_equal(judged(8, codes, confidence), whole)


def test_a_courtyard_stays_ground():
    roof = square(100) & ~square(30)
    codes = np.where(roof, 6, 2)
    np.testing.assert_array_equal(judged(8 * roof, codes, 0.6), codes)


@pytest.mark.parametrize(("confidence", "code"), [(0.6, 6), (0.99, 2)])
def test_ground_with_a_sheer_drop_all_round_is_a_roof_unless_the_model_is_sure(confidence, code):
    top = square(28.8, (144, 144))
    found = judged(8 * top, np.full(len(XY), 2), np.where(top, confidence, 0.99))
    assert set(found[top]) == {code} and set(found[~top]) == {2}


@pytest.mark.parametrize(
    ("side", "height", "code"),
    [(30, 4, 6), (30, 0, 2), (200, 4, 6)],
    ids=["a skylight", "a light well", "far from any ground"],
)
def test_a_speck_among_roofs_is_ground_only_at_the_level_of_ground_nearby(side, height, code):
    roof, speck = square(side), square(2.4)
    found = judged(np.where(speck, height, 10 * roof), np.where(roof & ~speck, 6, 2), 0.97)
    assert set(found[speck]) == {code} and set(found[~roof]) == {2}


@pytest.mark.parametrize(
    ("height", "gradient", "code"),
    [(8, 0, 5), (0, 0, 2), (0, 0.8, 2), (-4, 0, 2), (-15, 0, 1)],
    ids=["in the crown", "under it", "on a slope", "in a gully", "far below"],
)
def test_a_speck_at_a_tree_is_ground_only_near_the_level_of_the_land(height, gradient, code):
    crown, speck = square(14.4), square(2.4)
    z = gradient * XY[:, 0] + np.where(speck, height, 15 * crown)
    found = judged(z, np.where(crown & ~speck, 5, 2), 0.97)
    assert set(found[speck]) == {code} and set(found[~crown]) == {2}


ECHOES = (np.round((XY - 0.45) / 0.9) % 16 == 2).all(axis=1)  # one in every third bucket


@pytest.mark.parametrize(
    ("code", "confidence", "runner_up", "expected"),
    [(5, 0.9, 2, 2), (5, 0.97, 2, 5), (5, 0.7, 6, 5), (7, 0.9, 2, 7), (1, 0.9, 2, 1)],
    ids=["it may be ground", "hardly", "it may be a roof", "it is noise", "it may be noise"],
)
def test_the_lowest_echo_of_a_dense_forest_is_ground(code, confidence, runner_up, expected):
    codes, sureness = np.where(ECHOES, code, 5), np.where(ECHOES, confidence, 0.99)
    found = judged(20 * ~ECHOES, codes, sureness, runner_up=runner_up)
    np.testing.assert_array_equal(found, np.where(ECHOES, expected, 5))


def test_a_shrub_beside_known_ground_stays_a_shrub():
    shrub = square(9.6, (148.8, 148.8))
    codes = np.where(shrub, 5, 2)
    np.testing.assert_array_equal(judged(shrub, codes, np.where(shrub, 0.7, 1), runner_up=2), codes)


def test_a_blot_of_water_in_a_level_field_is_ground():
    found = judged(0, np.where(square(40), 9, 2), np.where(square(40), 0.8, 0.95))
    assert set(found) == {2}


@pytest.mark.parametrize(("confidence", "code"), [(0.55, 2), (0.9, 9)])
def test_a_pond_below_its_banks_is_water_only_if_that_is_likely(confidence, code):
    pond = square(40)
    waves = 0.1 * np.sin(XY[:, 0] / 3)
    found = judged((waves - 1) * pond, np.where(pond, 9, 2), np.where(pond, confidence, 0.95))
    np.testing.assert_array_equal(found, np.where(pond, code, 2))


def test_a_patch_of_ground_in_a_lake_is_water():
    lake, patch = square(200), square(20)
    found = judged(-1.0 * lake, np.where(lake & ~patch, 9, 2), np.where(patch, 0.6, 0.9))
    np.testing.assert_array_equal(found, np.where(lake, 9, 2))


ALL_GROUND = np.full(len(XY), 2)


def test_a_level_lake_that_is_suspected_in_one_place_is_water_up_to_its_banks():
    lake, suspected = square(115.2, (168, 168)), square(48, (168, 168))
    ripples = np.random.default_rng(0).normal(0, 0.02, len(XY))
    found = judged(ripples - lake, ALL_GROUND, np.where(suspected, 0.75, 0.99), runner_up=9)
    np.testing.assert_array_equal(found, np.where(lake, 9, 2))


@pytest.mark.parametrize(
    ("gradient", "confidence", "runner_up", "model"),
    [
        pytest.param(0.002, 0.6, 9, "asprs", id="it falls by 1 in 500"),
        pytest.param(0, 0.95, 9, "asprs", id="it is hardly suspected"),
        pytest.param(0, 0.6, 5, "asprs", id="it may be grass"),
        pytest.param(0, 0.6, 5, "aerial", id="the model has no water"),
    ],
)
def test_a_sunken_field_stays_ground(gradient, confidence, runner_up, model):
    z = gradient * XY[:, 0] - square(120)
    found = judged(z, ALL_GROUND, confidence, model=model, runner_up=runner_up)
    assert set(found) == {2}


def test_normalised_ground_is_no_lake():
    assert set(judged(0, ALL_GROUND, 0.6, runner_up=9)) == {2}


def test_a_level_roof_that_is_suspected_of_being_water_is_still_a_roof():
    top = square(28.8, (168, 168))
    found = judged(8 * top, ALL_GROUND, np.where(top, 0.6, 0.99), runner_up=9)
    np.testing.assert_array_equal(found, np.where(top, 6, 2))


def test_still_water_runs_as_far_in_small_batches(monkeypatch):
    confidence = np.where(square(48, (120, 168)), 0.75, 0.99)
    whole = judged(5, ALL_GROUND, confidence, runner_up=9)
    np.testing.assert_array_equal(whole == 9, square(144, (120, 168)))
    monkeypatch.setattr(objects, "_PIECES_AT_ONCE", 1_000)
    np.testing.assert_array_equal(judged(5, ALL_GROUND, confidence, runner_up=9), whole)


def test_a_field_is_not_outvoted_by_the_puddle_in_it():
    field, puddle = square(60), square(4)
    found = judged(0, np.where(puddle, 9, 2), np.where(puddle, 0.99, 0.8), kept=field)
    assert set(found[~puddle[field]]) == {2}


@pytest.mark.parametrize("code", [14, 15, 7, 18])
def test_a_doubtful_rare_class_gives_way_to_its_parent(code):
    doubtful, sure = square(3, (50, 50)), square(3)
    found = judged(0, np.where(doubtful | sure, code, 2), np.where(doubtful, 0.45, 0.95))
    assert set(found[doubtful]) == {1} and set(found[sure]) == {code}


def test_the_size_of_the_batches_changes_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    blocks = (XY // 11).astype(int).T
    z, confidence = rng.choice([0, 0, 0, 5], (30, 30))[*blocks], rng.uniform(0.4, 1, len(XY))
    codes = rng.choice([2, 2, 9, 6, 17, 5], (30, 30))[*blocks]
    whole = judged(z, codes, confidence)
    monkeypatch.setattr(objects.pieces, "_CELLS_AT_ONCE", 5_000)
    monkeypatch.setattr(objects, "_PIECES_AT_ONCE", 5_000)
    np.testing.assert_array_equal(judged(z, codes, confidence), whole)
    assert (whole != codes).mean() > 0.02


def test_a_file_labelled_apart_from_its_neighbour_judges_the_whole_object(
    cli, tmp_path, monkeypatch
):
    def with_a_blot(self, name, cells, *_):
        confidence, rows = np.zeros(len(cells)), rows_of(cells.buckets[cells.bucket_owned])
        is_blot = (np.abs(cells.xyz[:, :2] - 150) < 30).all(axis=1)
        confidence[rows] = np.where(is_blot, 0.8, 0.99)[rows]
        return CellResults(
            is_blot.astype(np.int16), confidence, None, kept=np.zeros((len(cells), 2))
        )

    monkeypatch.setattr(Engine, "_decide", with_a_blot)
    land, west = Cloud(np.c_[XY, 0 * XY[:, 0]]), XY[:, 0] < 135
    write_cloud(tmp_path / "in/a.laz", land[west])
    write_cloud(tmp_path / "in/b.laz", land[~west])
    for setting, codes in (("true", {2}), ("false", {2, 9})):
        options = ["--shard", "0/2", "--set", f"judge_objects={setting}"]
        cli("predict", "asprs", tmp_path / "in", "--out", tmp_path / setting, *options)
        (written,) = (tmp_path / setting).glob("*.laz")
        assert set(read_cloud(written).fields["preds"]) == codes


@pytest.mark.parametrize("command", ["predict", "deliver"])
def test_two_surveys_far_apart_in_one_folder_get_the_labels_that_each_gets_alone(
    cli, tile, tmp_path, command
):
    is_west = tile.xyz[:, 0] < np.median(tile.xyz[:, 0])
    for name, shift in (("a", 0), ("b", 200_000)):
        cloud = Cloud(tile.xyz + np.array([shift, shift, 0]))
        write_cloud(tmp_path / f"in/{name}/{name}_west.laz", cloud[is_west])
        write_cloud(tmp_path / f"in/{name}/{name}_east.laz", cloud[~is_west])
    start = ["predict", "asprs"] if command == "predict" else ["deliver"]
    field = "preds" if command == "predict" else "classification"
    labels = []
    for folder, out in (("in", "both"), ("in/b", "alone")):
        cli(*start, tmp_path / folder, "--out", tmp_path / out)
        (written,) = (tmp_path / out).rglob("b_west.laz")
        labels.append(read_cloud(written).fields[field])
    np.testing.assert_array_equal(*labels)


@pytest.mark.parametrize("edges", [0, 300, 700, 3000])
def test_the_components_are_scipys(edges):
    first, second = np.random.default_rng(edges).integers(1000, size=(2, edges))
    count, expected = connected_components(
        coo_matrix((np.ones(edges), (first, second)), [1000] * 2)
    )
    found = components(1000, np.r_[first, second], np.r_[second, first])
    assert found.max() + 1 == count == len(set(zip(found, expected, strict=True)))
