"""A delivery's buildings, trees and water, on land whose true objects are known."""

import shutil
import sqlite3

import numpy as np
import pyproj
import pytest
import shapely
from shapely import affinity, box
from test_delivery import US_FOOT, read_raster, save_las
from test_products import under
from test_remaking import correct

from kpconv import Cloud
from kpconv.io.geopackage import read_shapes
from kpconv.products.canopy import without_pits
from kpconv.products.masks import outlines
from kpconv.products.pixels import Pixels
from kpconv.products.shores import WIDEST_COVER, find_shores
from kpconv.products.walls import straighten
from kpconv.products.water import find_water

LAYERS = "buildings", "trees", "water"
ORIGIN = np.array([512_000.0, 5_400_064.0, 100])  # where four pieces of half-metre pixels meet
HALL = affinity.rotate(box(-15, -12, 15, 12) - box(-6, -4, 6, 4), 25)
POND = shapely.Point(2, 38).buffer(12)
TREES = np.array([[-30, 0.2, 20], [-27, -20, 12], [-22, -21, 15], [0.1, -26, 9]])  # x, y, height


def a_village():
    """The hall, the pond and two of the trees lie across the axes. The pond gives no return."""
    rng = np.random.default_rng(0)
    xy = rng.uniform([-40, -35], [30, 60], (60_000, 2))
    xy = xy[~shapely.contains_xy(POND, *xy.T)]
    z = np.clip(0.2 * (np.hypot(*(xy - POND.centroid.coords[0]).T) - 12), 0, 1)
    codes = np.where(shapely.contains_xy(HALL, *xy.T), 6, 2)
    z[codes == 6] += 7
    for *top, height in TREES:
        away = np.hypot(*(xy - top).T)
        crown = 1 + height - 2.5 * away
        is_hit = (away < 3) & (crown > z) & (rng.random(len(z)) < 0.8)
        z[is_hit], codes[is_hit] = crown[is_hit], 5
    return Cloud((np.c_[xy, z] + ORIGIN).round(2), {"classification": codes})


def save(path, cloud, **how):
    las = save_las(path, cloud, **how)
    las.classification = cloud.fields["classification"]
    las.write(path)


def objects_in(out, unit=1.0):
    """Each layer's shapes, in metres from the origin, and its fields."""
    layers = {name: read_shapes(out / "objects.gpkg", name) for name in LAYERS}
    return {
        name: (shapely.transform(shapes, lambda xy: xy * unit - ORIGIN[:2]), fields)
        for name, (shapes, fields) in layers.items()
    }


def assert_same_objects(out, other):
    for ours, theirs in zip(objects_in(out).values(), objects_in(other).values(), strict=True):
        assert shapely.equals_exact(ours[0], theirs[0]).all()
        np.testing.assert_equal(ours[1], theirs[1])


def iou(first, second):
    return (first & second).area / (first | second).area


def angles_of(ring):
    steps = np.diff(shapely.get_coordinates(ring), axis=0) @ [1, 1j]
    return np.abs(np.angle(steps / np.roll(steps, 1), deg=True))


@pytest.fixture(scope="module")
def village(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("village")
    save(folder / "in/a.laz", a_village())
    cli("deliver", folder / "in", "--out", folder / "out", "--keep", "all", "--resolution", 0.5)
    return folder / "out"


def test_a_hall_has_square_corners_its_courtyard_and_its_heights(village):
    (hall,), fields = objects_in(village)["buildings"]
    assert iou(hall, HALL) > 0.93
    assert [angles_of(r).round(3).tolist() for r in shapely.get_rings(hall)] == [[90] * 4] * 2
    assert fields["area"] == pytest.approx(hall.area, abs=0.01)
    assert [*fields["ground_level"], *fields["height"]] == pytest.approx([101, 7], abs=0.02)


def test_each_tree_has_its_top_and_its_own_crown(village):
    crowns, fields = objects_in(village)["trees"]
    found = np.c_[fields["x"] - ORIGIN[0], fields["y"] - ORIGIN[1], fields["height"]]
    xyz = a_village().xyz - ORIGIN - [0, 0, 1]
    for tree, top in zip(TREES, found[found[:, 0].argsort()], strict=True):
        returns = xyz[np.hypot(*(xyz[:, :2] - tree[:2]).T) < 2]
        highest = returns[returns[:, 2].argmax()]
        assert top[:2] == pytest.approx(highest[:2], abs=0.26)  # half a pixel
        assert top[2] == pytest.approx(highest[2], abs=0.01)
    assert shapely.contains_xy(crowns, *found[:, :2].T).all()
    assert fields["area"].sum() == pytest.approx(shapely.union_all(crowns).area)
    assert fields["area"].max() == pytest.approx(np.pi * 3**2, rel=0.25)


def test_a_pond_with_no_returns_is_level_and_not_above_its_banks(village):
    (pond,), fields = objects_in(village)["water"]
    assert iou(pond, POND) > 0.93 and fields["is_level"].all()
    inside, bank = (
        under(village / "dtm/a.tif", shapely.get_coordinates(POND.buffer(by)) + ORIGIN[:2])
        for by in (-1.5, 1)
    )
    assert np.ptp(inside) == 0 and inside[0] == pytest.approx(fields["level"][0], abs=1e-3)
    assert 99.95 < inside[0] <= bank.min()


def test_gdal_opens_the_layers(village, tool):
    layers = tool("ogrinfo", "-json", "-so", village / "objects.gpkg")["layers"]
    counts = {layer["name"]: layer["featureCount"] for layer in layers}
    assert counts == {"buildings": 1, "trees": 4, "water": 1}
    for layer in layers:
        (geometry,) = layer["geometryFields"]
        assert pyproj.CRS(geometry["coordinateSystem"]["wkt"]).to_epsg() == 32631


@pytest.mark.slow
@pytest.mark.parametrize("calls", [1, 4])
def test_four_tiles_give_the_objects_and_the_lake_of_their_union(cli, village, tmp_path, calls):
    cloud, options = a_village(), ["--out", tmp_path / "out", "--keep", "all", "--resolution", 0.5]
    quarter = ((cloud.xyz - ORIGIN)[:, :2] >= [5, 33]) @ [1, 2]
    for number in range(4):
        save(tmp_path / f"in/{number}.laz", cloud[quarter == number])
    for path in sorted((tmp_path / "in").iterdir()) if calls == 4 else [tmp_path / "in"]:
        cli("deliver", path, *options)
    assert_same_objects(tmp_path / "out", village)
    lake = ORIGIN + np.array([[3, 31, 0]])
    assert under(tmp_path / "out/dtm/0.tif", lake) == under(village / "dtm/a.tif", lake)


@pytest.mark.slow
def test_a_survey_in_feet_has_the_same_objects_in_feet(cli, village, tmp_path):
    save(tmp_path / "a.laz", a_village(), crs="EPSG:2263", unit=US_FOOT)
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--keep", "all")
    feet, metres = objects_in(tmp_path / "out", US_FOOT), objects_in(village)
    for name, height in zip(LAYERS, ("height", "height", "level"), strict=True):
        assert iou(*(shapely.union_all(each[name][0]) for each in (feet, metres))) > 0.8
        heights = np.sort(feet[name][1][height]) * US_FOOT
        assert heights == pytest.approx(np.sort(metres[name][1][height]), abs=0.05)


@pytest.mark.slow
def test_the_fields_of_another_system_are_moved_with_its_shapes(cli, tmp_path):
    save(tmp_path / "in/a.laz", a_village(), crs="EPSG:32618")
    save(tmp_path / "in/b.laz", a_village(), crs="EPSG:2263", unit=US_FOOT)
    cli("deliver", tmp_path / "in", "--out", tmp_path / "out", "--keep", "all")
    _, fields = read_shapes(tmp_path / "out/objects.gpkg", "buildings")
    for first, second in (fields["height"], fields["area"]):
        assert first == pytest.approx(second, rel=0.02)
    crowns, fields = read_shapes(tmp_path / "out/objects.gpkg", "trees")
    assert len(crowns) == 8 and shapely.contains_xy(crowns, fields["x"], fields["y"]).all()


@pytest.mark.slow
def test_objects_follow_a_correction_and_a_users_edits_are_kept(cli, village, tmp_path):
    out = shutil.copytree(village, tmp_path / "out")
    with sqlite3.connect(out / "objects.gpkg") as database:
        database.execute("DELETE FROM trees")
    database.close()
    edited = (out / "objects.gpkg").read_bytes()
    cli("deliver", out, "--out", out)
    assert (out / "objects.gpkg").read_bytes() == edited

    shed = box(18, -30, 26, -24)
    correct(out / "laz/a.laz", 6, lambda xyz: shapely.contains_xy(shed, *(xyz - ORIGIN).T[:2]))
    assert "is now objects.earlier-1.gpkg" in cli("deliver", out, "--out", out).err
    assert (out / "objects.earlier-1.gpkg").read_bytes() == edited
    assert max(iou(shed, each) for each in objects_in(out)["buildings"][0]) > 0.85
    cli("deliver", out / "laz", "--out", tmp_path / "fresh", "--keep", "all", "--resolution", 0.5)
    assert_same_objects(out, tmp_path / "fresh")

    (out / "objects.gpkg").unlink()
    for cache in (".objects", ".shores"):
        shutil.rmtree(out / ".kpconv" / cache)
    cli("deliver", out, "--out", out)
    assert_same_objects(out, tmp_path / "fresh")


def test_bare_land_gives_empty_layers(cli, tmp_path):
    cloud = a_village()
    save(tmp_path / "a.laz", cloud[(cloud.xyz[:, :2] > ORIGIN[:2] + 20).all(axis=1)])
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--keep", "all")
    for shapes, fields in objects_in(tmp_path / "out").values():
        assert len(shapes) == 0 and "area" in fields
    assert read_raster(tmp_path / "out/chm/a.tif")[0].max() == 0


@pytest.mark.parametrize(
    ("shape", "corners"),
    [
        (affinity.rotate(box(0, 0, 40, 16) | box(0, 0, 14, 32), 37), [6]),
        (affinity.rotate(box(0, 0, 700, 300), 3), [4]),
        (affinity.rotate(shapely.Polygon([(0, 0), (60, 0), (40, 24), (0, 24)]), 10), [4]),
        (shapely.Point(0, 0).buffer(30), range(10, 25)),
    ],
)
def test_walls_follow_square_huge_oblique_and_round_roofs(shape, corners):
    low = np.floor(shape.bounds[:2]) - 1
    centres = np.indices((np.ceil(shape.bounds[2:]) - low + 1).astype(int)).T + low + 0.5
    (roof,), _ = outlines(shapely.contains_xy(shape, *centres.T), low)
    walls = straighten(roof, 0.5)
    assert iou(walls, shape) > 0.96 and len(walls.exterior.coords) - 1 in corners


def test_pits_are_filled_and_gaps_and_tops_stay():
    rng = np.random.default_rng(0)
    canopy = rng.uniform(19.5, 20.5, (60, 60)).astype(np.float32)
    pitted = np.where(rng.random(canopy.shape) < 0.2, rng.uniform(0, 15, canopy.shape), canopy)
    pitted[20:26, 20:26] = 0
    filled = without_pits(pitted, 0.5, 1)
    assert not filled[21:25, 20:26].any() and filled[30:-3, 3:-3].min() > 18
    assert np.array_equal(filled[pitted > 19], canopy[pitted > 19])


def water_on(height, has_no_return, is_water=lambda x, y: x < 0, density=3, plants=0):
    """The bodies on 150 by 100 m of land, in pixels of a metre."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, [150, 100], (int(15_000 * density), 2)).T
    xyz = np.c_[x, y, height(x, y) + rng.normal(0, 0.03, len(x))]
    is_hit, pixels = ~has_no_return(x, y), Pixels(1, 1)
    codes = np.where(is_water(x, y), 9, np.where(rng.random(len(x)) < plants, 5, 2))
    pixels.add(xyz[is_hit], codes.astype(np.uint8)[is_hit])
    return find_water({(0, 0): find_shores(pixels, (0, 0), 1)}, pixels).bodies


def inside(shape):
    return lambda x, y: shapely.contains_xy(shape, x, y)


def valley(x, y):
    return np.clip(0.2 * (np.abs(y - 50) - 25), 0, 2)


def in_the_valley(x, y):
    return np.abs(y - 50) < 25


@pytest.mark.parametrize(
    ("height", "has_no_return"),
    [
        (lambda x, y: 0 * x, lambda x, y: np.hypot(x - 70, y - 50) < 20),
        (lambda x, y: 0 * x, lambda x, y: (x > 60) & (y > 40)),
        (lambda x, y: 0 * x, in_the_valley),
        (lambda x, y: 0.2 * x + valley(x, y), in_the_valley),
    ],
    ids=["a hole", "a missing corner", "between two strips", "a steep valley"],
)
def test_a_dry_gap_is_no_water(height, has_no_return):
    assert water_on(height, has_no_return) == []


def test_a_scan_that_is_sparse_for_its_pixels_has_no_water():
    assert water_on(valley, lambda x, y: x < 0, density=0.2) == []


@pytest.mark.parametrize("has_returns", [True, False])
@pytest.mark.parametrize("gradient", [0, 0.01])
def test_a_wide_river_crosses_the_survey_and_is_level_only_if_it_is(gradient, has_returns):
    (river,) = water_on(
        lambda x, y: gradient * x + valley(x, y),
        lambda x, y: in_the_valley(x, y) & (not has_returns),
        in_the_valley,
    )
    assert iou(river.outline, box(0, 25, 150, 75)) > 0.93
    assert (river.flat is None) == (gradient > 0)
    assert river.level == pytest.approx(75 * gradient, abs=0.15)


def test_a_lake_does_not_flood_the_part_that_was_not_flown():
    def in_the_lake(x, y):
        return np.hypot(x - 50, y - 50) < 20

    (lake,) = water_on(
        lambda x, y: 1.0 - in_the_lake(x, y), lambda x, y: (x > 66) & (x < 140), in_the_lake
    )
    assert lake.outline.area < 1.3 * np.pi * 20**2


def test_a_lake_does_not_flood_a_missing_corner():
    def in_the_lake(x, y):
        return np.hypot(x - 60, y - 25) < 35

    (lake,) = water_on(
        lambda x, y: 1.0 - in_the_lake(x, y), lambda x, y: (x > 60) & (y > 25), in_the_lake
    )
    assert (lake.outline & box(72, 37, 150, 100)).area == 0


@pytest.mark.parametrize("degrees", [0, 4, 25])
@pytest.mark.parametrize("radius", [40, 50])
def test_a_lake_does_not_flood_a_missing_tile_that_others_enclose(radius, degrees):
    tile, lake = (
        affinity.rotate(box(60, 20, 120, 80), degrees),
        shapely.Point(55, 50).buffer(radius),
    )
    bodies = water_on(lambda x, y: 1.0 - inside(lake)(x, y), inside(tile), inside(lake))
    # Water goes on a little way into any gap, as it does under trees.
    land = tile - lake.buffer(WIDEST_COVER)
    assert bodies and sum((body.outline & land).area for body in bodies) == 0


def test_a_missing_tile_in_the_middle_of_a_lake_is_water():
    tile = box(60, 20, 120, 80)
    (lake,) = water_on(lambda x, y: 1.0 * (x < 20), inside(tile), lambda x, y: x >= 20)
    assert lake.outline.contains(tile)


def test_a_lake_with_straight_shores_and_no_square_corner_is_no_missing_tile():
    lake = box(35, 27, 115, 73).buffer(17)
    gap = lake.buffer(-4) | (
        lake & box(85, 0, 150, 100)
    )  # Only the west has returns, by the shore.
    (found,) = water_on(lambda x, y: 1.0 - inside(lake)(x, y), inside(gap), inside(lake))
    assert iou(found.outline, lake) > 0.9


def test_a_sea_with_few_returns_reaches_the_surveys_edge():
    def has_no_return(x, y):
        return (x > 40) & (np.arange(len(x)) % 40 > 0)

    (sea,) = water_on(lambda x, y: np.maximum(4 - x / 10, 0), has_no_return, lambda x, y: x > 40)
    assert iou(sea.outline, box(40, 0, 150, 100)) > 0.93


def test_a_river_does_not_spread_under_a_forest_that_hides_the_ground():
    (river,) = water_on(valley, lambda x, y: x < 0, in_the_valley, plants=0.97)
    assert iou(river.outline, box(0, 25, 150, 75)) > 0.9


def test_the_returns_in_a_canal_show_it_though_they_are_classed_as_ground():
    def in_the_canal(x, y):
        return np.abs(y - 50) < 8

    def has_no_return(x, y):
        return in_the_canal(x, y) & (np.arange(len(x)) % 500 > 0)

    (canal,) = water_on(lambda x, y: 1.0 - in_the_canal(x, y), has_no_return)
    assert iou(canal.outline, box(0, 42, 150, 58)) > 0.9 and abs(canal.level) < 0.05
