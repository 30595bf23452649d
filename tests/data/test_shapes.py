"""Many small clouds: their cells, their one cache entry, and their shared batches."""

import logging

import numpy as np
import pytest
import torch
from helpers import as_options, files_in

from kpconv import Cloud, Config, Predictor, prepare, read_cloud, save_model, write_cloud
from kpconv.data import workers
from kpconv.data.cache import cache_files
from kpconv.data.packed import open_clouds
from kpconv.data.shapes import ShapeSubsampler
from kpconv.data.source import Source
from kpconv.data.subsampler import subsample_source
from kpconv.datasets.simulated_layouts import solid
from kpconv.datasets.user_shapes import with_label
from kpconv.errors import DataError
from kpconv.inference.engine import Engine
from kpconv.model.loading import build_network
from kpconv.progress import warn_once

PARTS = Config(task="part_segmentation", classes=["low", "high"], cell_size=0.15)
HEADER = "ply\nformat binary_little_endian 1.0\nelement vertex {}\n{}end_header\n"


def shape(seed, points=300):
    rng = np.random.default_rng(seed)
    xyz = solid("box", points, rng)[:, :3] * rng.uniform(1, 4, 3) + 1000
    labels = np.digitize(xyz[:, 2], [1000, 1000.9])  # No class lists the third.
    return Cloud(xyz, {"label": labels, "heat": rng.random(points)})


def write_shapes(folder, count, turned=False):
    """Boxes and poles, as float32 and nothing else."""
    rng, properties = np.random.default_rng(0), "".join(f"property float {a}\n" for a in "xyz")
    for number in range(count):
        kind = ("box", "pole")[number % 2]
        xyz = solid(kind, 300, rng)[:, :3] * [1, 0.4, 0.7]
        flat = (xyz[:, 0] + 1j * xyz[:, 1]) * np.exp(turned * rng.uniform(0, 7) * 1j)
        rows = np.column_stack([flat.real, flat.imag, xyz[:, 2]]).astype("<f4")
        (folder / kind).mkdir(parents=True, exist_ok=True)
        content = HEADER.format(len(rows), properties).encode() + rows.tobytes()
        (folder / kind / f"{number}.ply").write_bytes(content)
    return folder


@pytest.mark.parametrize("has_gap", [False, True])
def test_a_shape_gets_the_cells_that_a_scene_would(has_gap):
    config, cloud = PARTS.replace(features="one,heat", batch_fields="heat"), shape(0)
    if has_gap:
        cloud.xyz[5] = np.nan
    ours, our_counts = ShapeSubsampler(config, True).subsample(Source.of_cloud(cloud))
    general, counts = subsample_source(Source.of_cloud(cloud), config, True)
    for name in ("xyz", "channels", "labels", "fields"):
        np.testing.assert_array_equal(
            getattr(ours, name)[ours.point_cells], getattr(general, name)[general.point_cells]
        )
    assert ours.truth.tolist() == general.truth.tolist()
    for name in ("cells", "class_cells", "class_points", "unlisted"):
        assert getattr(our_counts, name) == getattr(counts, name)


def test_the_pack_gives_each_shape_back_and_follows_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("KPCONV_CACHE", str(tmp_path / "cache"))
    config, clouds = PARTS.replace(batch_fields="heat"), [shape(0), shape(1)[:1], shape(2)]
    sources = [Source.of_file(tmp_path / f"{number}.ply") for number in range(3)]
    for source, cloud in zip(sources, clouds, strict=True):
        write_cloud(source.files[0], cloud)
    packed = open_clouds(sources, config)
    for number, source in enumerate(sources):
        cells, counts = ShapeSubsampler(config, True).subsample(source)
        np.testing.assert_allclose(packed[number].xyz, cells.xyz, atol=1e-6)
        assert packed[number].labels.tolist() == cells.labels.tolist()
        assert packed[number].fields.tolist() == cells.fields.tolist()
        assert packed.class_cells[number].tolist() == counts.class_cells
    assert packed.unlisted == {2: sum((cloud.fields["label"] == 2).sum() for cloud in clouds)}
    write_cloud(sources[2].files[0], clouds[2][:2])
    assert open_clouds(sources, config).sizes[2] == 2


def test_workers_pack_and_label_as_one_process_does(tmp_path, monkeypatch):
    sources = list(map(Source.of_file, sorted(write_shapes(tmp_path / "data", 9).rglob("*.ply"))))
    sources = [with_label(source, number % 2, PARTS) for number, source in enumerate(sources)]
    config = PARTS.replace(network="kpconvd_shapes", width=16, neighbor_limits=[20] * 3)
    engine, results = Engine(build_network(config), config, torch.device("cpu")), []
    monkeypatch.setattr(workers, "_GROUP", 2)
    for count in (1, 2):
        monkeypatch.setattr(workers, "thread_count", lambda _, count=count: count)
        monkeypatch.setenv("KPCONV_CACHE", str(tmp_path / f"cache_{count}"))
        open_clouds(sources, config)
        found = [each.confidence(slice(None)).tolist() for _, each in engine.label_all(sources, 1)]
        results.append((cache_files()[0].read_bytes(), found))
    assert results[0] == results[1]


def test_the_cache_is_an_entry_a_split_and_no_larger_than_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("KPCONV_CACHE", str(tmp_path / "cache"))
    data = write_shapes(tmp_path / "data", 40)
    prepare(Config(task="classification", train_data=data, cell_size=0.001))
    assert len(cache_files()) == 2
    cached = sum(file.stat().st_size for file in cache_files())
    assert cached <= sum(file.stat().st_size for file in data.rglob("*.ply"))


def test_workers_keep_the_order_and_pass_on_warnings_and_errors(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(workers, "thread_count", lambda _: 2)
    monkeypatch.setattr(workers, "_GROUP", 2)
    sources = [Source.of_file(tmp_path / f"{number}.ply") for number in range(11)]

    def names(group):
        warn_once("Odd files.")
        return [source.name for source in group]

    with caplog.at_level(logging.WARNING):
        found = [name for _, result in workers.map_groups(names, sources) for name in result]
    assert found == list(map(str, range(11)))
    assert caplog.messages == ["Odd files."]
    with pytest.raises(DataError, match=r"0\.ply does not exist"):
        list(workers.map_groups(lambda group: list(group[0].read()), sources))


@pytest.mark.parametrize("task", ["classification", "part_segmentation"])
@pytest.mark.parametrize("votes", [1, 3])
def test_shapes_in_a_batch_get_the_results_of_windows(task, votes):
    config = PARTS.replace(
        task=task, network="kpconvd_shapes", width=16, features="one,crop_position"
    )
    config = config.replace(
        neighbor_limits=[30] * config.levels, batch_points=500, augment_noise=0.02
    )
    engine = Engine(build_network(config), config, torch.device("cpu"))
    sources = [Source.of_cloud(shape(seed, size)) for seed, size in enumerate([300, 9, 0, 200, 99])]
    results = list(engine.label_all(sources, votes))
    assert [source for source, _ in results] == sources
    for source, labelling in results:
        cells, _ = subsample_source(source, config, False)
        sums = engine._add_up("", cells, engine.cutting(votes), "probabilities")
        expected = sums[cells.point_cells] / votes
        np.testing.assert_allclose(labelling.probabilities(slice(None)), expected, atol=1e-5)


def test_a_damaged_shape_does_not_stop_its_batch(cli, tmp_path):
    data = write_shapes(tmp_path / "data", 4)
    config = Config(task="classification", classes=["box", "pole"], width=16)
    config = config.replace(neighbor_limits=[20] * config.levels)
    save_model(build_network(config), config, model := tmp_path / "model.tar")
    (data / "box/0.ply").write_bytes((data / "box/0.ply").read_bytes()[:-5])
    assert "0.ply" in cli("predict", model, data, "--out", tmp_path / "out", status=2).err
    written = [name for name in files_in(tmp_path / "out") if name.endswith(".ply")]
    assert written == ["box/2.ply", "pole/1.ply", "pole/3.ply"]
    alone = Predictor(model).predict(read_cloud(data / "pole/3.ply"))
    confidence = read_cloud(tmp_path / "out/pole/3.ply").fields["confidence"]
    np.testing.assert_allclose(confidence, alone.confidence, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "turned", "rotation"),
    [(40, False, "none"), (40, True, "vertical"), (6, False, "vertical")],
)
def test_only_shapes_that_are_surely_aligned_are_not_turned(tmp_path, count, turned, rotation):
    given = Config(task="classification", train_data=write_shapes(tmp_path, count, turned))
    assert prepare(given)[0].augment_rotation == rotation
    assert prepare(given.replace(augment_rotation="all"))[0].augment_rotation == "all"


@pytest.mark.slow
def test_the_proposed_classifier_learns_and_exports(cli, tmp_path):
    data, run = write_shapes(tmp_path / "data", 40), tmp_path / "run"
    short = as_options({"epochs": 1, "steps_per_epoch": 40, "crops_per_batch": 8, "width": 16})
    cli("train", data, "--recipe", "classification", "--out", run, *short)
    assert cli("test", run, "--json").json["accuracy"] == 1
    said = cli("predict", run, data / "pole/1.ply", "--out", tmp_path / "one.ply").err
    assert "1.ply: pole, with confidence" in said
    cli("export", run, "--out", tmp_path / "model.onnx")
    cloud = read_cloud(data / "box/0.ply")
    ours, exported = (Predictor(m).predict(cloud, votes=2) for m in (run, tmp_path / "model.onnx"))
    np.testing.assert_allclose(exported.probabilities, ours.probabilities, atol=1e-4)
