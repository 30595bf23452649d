"""The network with a context, the terrain in the world, and labelling in tiles."""

from dataclasses import replace
from types import SimpleNamespace

import laspy
import numpy as np
import pytest
from helpers import CLASS_OPTIONS, as_options

from kpconv import Cloud, Config, Predictor, read_cloud, write_cloud
from kpconv.cloud import join_clouds
from kpconv.data import records
from kpconv.data.augmentation import Augmentation
from kpconv.data.batches import stack_crops
from kpconv.data.source import Source
from kpconv.data.subsampler import Subsampler, subsample_source
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.inference import fused_tiles, mosaics, tiles
from kpconv.io.las.points import LasFile
from kpconv.model.loading import build_network
from kpconv.nn import KPFCNN
from kpconv.ops import use_backend

SETTINGS = {"cell_size": 0.5, "crop_radius": 10, "steps_per_epoch": 60, "val_steps": 1}
TERRAIN = Config(features="above_terrain", cell_size=0.5, classes=CLASSES)


@pytest.fixture(scope="module")
def model(cli, survey, tmp_path_factory):
    run = tmp_path_factory.mktemp("context") / "run"
    cli("train", survey, "--out", run, *CLASS_OPTIONS, *as_options(SETTINGS), "--epochs", 1)
    return run


@pytest.fixture(scope="module")
def land():
    """Wider than the network sees. No point lies on the edge of a cell."""
    cloud = simulate_survey(5, size=260, density=1.2)
    return replace(cloud, xyz=cloud.xyz + 3e-4)


def plane(side, slope=0.0, density=4, seed=0):
    xy = np.random.default_rng(seed).uniform(0, side, (round(side * side * density), 2))
    return np.column_stack([xy, 100 + slope * xy[:, 0]])


def count_decodings(monkeypatch):
    """A list that gets a file's path whenever it is decoded whole."""
    reads, decode = [], LasFile._decode

    def counted(file, step, layers, in_parallel):
        reads.extend([file.path] * in_parallel)
        return decode(file, step, layers, in_parallel)

    monkeypatch.setattr(LasFile, "_decode", counted)
    return reads


def heights_of(xyz):
    cells, _ = subsample_source(Source.of_cloud(Cloud(xyz)), TERRAIN, labelled=False)
    return cells.channels[cells.point_cells]


@pytest.mark.parametrize("roof", [6, 70, 300])
def test_the_widest_window_finds_the_height_of_a_flat_roof(roof):
    xyz = plane(roof + 60, density=1)
    on_roof = (np.abs(xyz[:, :2] - 30 - roof / 2) < roof / 2).all(axis=1)
    xyz[on_roof, 2] += 8
    np.testing.assert_allclose(heights_of(xyz)[:, 5], 8 * on_roof, atol=0.01)


def test_a_roof_in_a_corner_is_walled_off_and_a_hill_is_not():
    xyz = plane(300, density=0.5)
    on_roof = (xyz[:, :2] < 120).all(axis=1)
    hill = 30 * np.exp(-np.square((xyz[:, :2] - 220) / 40).sum(axis=1))
    xyz[:, 2] += 8 * on_roof + hill
    widest, walled = heights_of(xyz)[:, 5:7].T
    assert widest[on_roof].max() < 0.1 < 20 < widest[hill > 25].min()
    assert np.abs(walled[on_roof] - 8).mean() < 0.1 and walled[hill > 1].max() < 2


def test_a_hillside_is_terrain_for_every_window():
    xyz = plane(120, slope=0.8)
    assert np.quantile(heights_of(xyz)[:, :7], 0.9, axis=0).max() < 0.8 * 2 * TERRAIN.cell_size


@pytest.mark.parametrize(("density", "share"), [(12, 0.01), (0.3, 0.002)])
def test_echoes_from_below_the_ground_leave_its_height_alone(density, share):
    xyz, rng = plane((40_000 / density) ** 0.5, density=density), np.random.default_rng(1)
    low = rng.random(len(xyz)) < share
    xyz[low, 2] -= rng.uniform(3, 30, low.sum())
    heights = heights_of(xyz)
    assert (np.abs(heights[~low]) < 0.1).all(axis=1).mean() > 0.995
    assert (heights[low, -1] < -2).mean() > 0.9


def test_heights_do_not_depend_on_the_blocks(land, monkeypatch):
    expected = heights_of(land.xyz)
    monkeypatch.setattr(records, "BLOCK_IN_BUCKETS", 5)
    np.testing.assert_array_equal(heights_of(land.xyz), expected)


def test_a_cell_has_the_same_heights_in_any_crop_and_they_follow_its_scale(tile):
    cells, _ = subsample_source(Source.of_cloud(tile), TERRAIN, labelled=False)
    config, middle = TERRAIN.replace(crop_radius=14), cells.xyz.mean(axis=0)

    def metres(shift, matrix):
        batch = stack_crops([cells.crop(0, middle + shift, config)], [Augmentation(matrix)], config)
        heights = np.expm1(2 * batch.features.numpy()) * config.cell_size / 4
        return dict(zip(batch.cells.tolist(), heights, strict=True))

    plain = metres(0, np.eye(3))
    turned = metres(4, np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1.5]]))
    both = [row for row in plain if row in turned and plain[row].min() >= 0]
    assert len(both) > 300 and max(plain[row].max() for row in both) > 2
    for row in both:
        np.testing.assert_allclose(turned[row], 1.5 * plain[row], atol=1e-3)


@pytest.mark.parametrize("votes", [1, 2])
def test_any_size_of_tile_gives_the_result_of_one(model, land, monkeypatch, votes):
    expected = Predictor(model).predict(land, votes)
    monkeypatch.setattr(fused_tiles, "CELLS_IN_A_TILE", 9000)
    monkeypatch.setattr(fused_tiles, "CONTEXT_CELLS_IN_A_TILE", 500)
    found, cells = (
        Predictor(model).predict(land, votes),
        subsample_source(Source.of_cloud(land), Predictor(model).config, False)[0],
    )
    assert len(list(tiles.plan_tiles(cells.buckets, cells.bucket_owned, 9000))) > 1
    assert (found.labels == land.fields["classification"]).mean() > 0.9
    np.testing.assert_array_equal(found.probabilities, expected.probabilities)


@pytest.mark.parametrize(("most_points", "most_reads"), [(10**9, 1), (70_000, 2)])
def test_a_folder_gets_the_labels_of_one_file(
    cli, model, land, tmp_path, monkeypatch, most_points, most_reads
):
    part = ((land.xyz[:, :2] - land.xyz[:, :2].min(axis=0)) // [66, 131]).astype(int) @ [2, 1]
    for number in range(8):
        write_cloud(tmp_path / f"in/{number}.laz", land[part == number])
    reads = count_decodings(monkeypatch)
    monkeypatch.setattr(mosaics, "MOST_POINTS_IN_A_MOSAIC", most_points)
    cli("predict", model, tmp_path / "in", "--out", tmp_path / "out", "--extra", "probabilities")
    assert max(map(reads.count, reads)) == most_reads

    # As one cloud in another order, with the coordinates that the files hold.
    joined = join_clouds([read_cloud(tmp_path / f"in/{number}.laz") for number in range(8)])
    expected = Predictor(model).predict(joined[::-1]).probabilities[::-1]
    outputs = [read_cloud(tmp_path / f"out/{number}.laz").fields for number in range(8)]
    found = [np.concatenate([fields[f"prob_{name}"] for fields in outputs]) for name in CLASSES]
    np.testing.assert_array_equal(np.transpose(found), expected)


@pytest.mark.parametrize(
    ("command", "free", "count"), [("predict", 1e12, 1), ("deliver", 1e12, 1), ("predict", 1e5, 2)]
)
def test_a_laz_is_decoded_once_if_the_disk_has_room(
    cli, tile, tmp_path, monkeypatch, command, free, count
):
    write_cloud(tmp_path / "in.laz", tile)
    reads = count_decodings(monkeypatch)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    cli(
        command, *["asprs"] * (command == "predict"), tmp_path / "in.laz", "--out", tmp_path / "out"
    )
    assert len(reads) == count
    (written,), given = tmp_path.glob("out/**/in.laz"), read_cloud(tmp_path / "in.laz")
    np.testing.assert_array_equal(read_cloud(written).xyz, given.xyz)
    np.testing.assert_array_equal(
        read_cloud(written).fields["intensity"], given.fields["intensity"]
    )


def test_a_las_file_has_the_confidence_in_a_byte_that_reads_from_0_to_1(model, tile, tmp_path):
    withheld = np.arange(len(tile)) % 50 == 0
    write_cloud(tmp_path / "in.laz", replace(tile, fields=tile.fields | {"withheld": withheld}))
    (predictor := Predictor(model)).predict_file(tmp_path / "in.laz", tmp_path / "out.laz")
    expected = predictor.predict(read_cloud(tmp_path / "in.laz")).confidence
    las = laspy.read(tmp_path / "out.laz")
    assert las.points.array["confidence"].dtype == np.uint8
    for found in (np.array(las.confidence), read_cloud(tmp_path / "out.laz").fields["confidence"]):
        np.testing.assert_allclose(found, expected, rtol=0, atol=0.002 + 1e-6)
        np.testing.assert_array_equal(found == 0, withheld)
        assert found.max() <= 1


def test_each_file_of_a_mosaic_has_its_own_depth_of_colour(tile, tmp_path):
    for name, shift, white in (("a", 0, 255), ("b", 30, 65535)):
        colors = dict.fromkeys(["red", "green", "blue"], np.full(len(tile), white, np.uint16))
        write_cloud(tmp_path / f"{name}.ply", Cloud(tile.xyz + np.array([shift, 0, 0]), colors))
    config = Config(features="color", cell_size=0.5, classes=CLASSES)
    sources = mosaics.with_footprints(
        [Source.of_file(p) for p in sorted(tmp_path.iterdir())], config, width=10
    )
    subsampler = Subsampler(config, labelled=False)
    subsampler.borrow(parts := [subsampler.add(sources[0])])
    cells, _ = subsampler.finish(parts)
    assert not cells.owned.all()
    np.testing.assert_allclose(cells.channels, 1, atol=1e-6)


def test_the_network_sees_fifty_metres_each_way_with_cells_of_thirty_centimetres():
    config = Config(features="one", cell_size=0.3, crop_radius=2, classes=CLASSES)
    cells, _ = subsample_source(Source.of_cloud(Cloud(plane(160, density=1))), config, False)
    batch = stack_crops([cells.crop(0, np.array([80, 80, 0]), config)], [Augmentation()], config)
    batch.context.requires_grad_()
    build_network(config).eval()(batch).sum().backward()
    seen = batch.points[3][batch.context.grad[:, 0] != 0, :2]
    assert (seen.amax(dim=0) > 50).all() and (seen.amin(dim=0) < -50).all()


def test_a_network_of_the_users_own_is_labelled_in_windows(model, tile):
    class Own(KPFCNN):
        def forward(self, batch):
            assert batch.points[0][:, :2].norm(dim=1).max() <= 1.001 * config.crop_radius
            return super().forward(batch)

    config = Predictor(model).config
    windows = Predictor(model, net=Own(config)).predict(tile)
    assert (windows.labels == Predictor(model).predict(tile).labels).mean() > 0.97


@pytest.mark.parametrize("ask", [Predictor.outputs, Predictor.embed])
def test_tiles_in_cpp_give_what_tiles_in_torch_do(model, tile, ask):
    found = ask(Predictor(model), tile)
    with use_backend("reference"):
        expected = ask(Predictor(model), tile)
    # A neighbour halfway between two kernel points can go to either, by rounding.
    assert (np.abs(found - expected) < 1e-3).mean() > 0.995


@pytest.mark.slow
def test_a_default_training_survives_low_noise_that_it_never_saw(cli, survey, tmp_path):
    length = ["--epochs", 1, "--set", "steps_per_epoch=80", "--set", "val_steps=1"]
    cli("train", survey / "train", *CLASS_OPTIONS, *length, "--out", tmp_path / "run")
    tile, rng = read_cloud(survey / "val/c.laz"), np.random.default_rng(0)
    strays = tile[rng.random(len(tile)) < 0.002]
    strays.xyz[:, 2] = tile.xyz[:, 2].min() - rng.uniform(3, 30, len(strays))
    predictor = Predictor(tmp_path / "run")
    clean, noisy = (predictor.predict(c).labels for c in (tile, join_clouds([tile, strays])))
    assert (clean == tile.fields["classification"]).mean() > 0.9
    assert (noisy[: len(tile)] == clean).mean() > 0.98
