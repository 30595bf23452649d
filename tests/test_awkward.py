"""Files, folders and settings as other people have them: nothing is lost or misread in silence."""

import errno
import io
import shutil
import sys
from dataclasses import replace

import numpy as np
import pyproj
import pytest
import torch
from helpers import CLASS_OPTIONS, ROOT, TINY_OPTIONS, files_in, prepare_tiny, python

from kpconv import (
    Batch,
    Cloud,
    Config,
    ModelTester,
    Predictor,
    make_batch,
    ops,
    read_cloud,
    write_cloud,
)
from kpconv.cluster import choose_shard
from kpconv.data.source import sources_of_files
from kpconv.datasets.simulator import CLASSES
from kpconv.errors import ModelError, SettingsError
from kpconv.geometry import build_pyramid
from kpconv.inference.mosaics import with_footprints
from kpconv.io import las
from kpconv.io.files import remove_remains, write_atomically
from kpconv.io.finding import find_clouds
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.model.settings_file import read_settings, write_settings
from kpconv.training.finetuning import load_what_fits


@pytest.fixture
def label(cli, tmp_path):
    def run(path, *options, status=0):
        out = tmp_path / f"labelled_{path.name}"
        said = cli("predict", "asprs", path, "--out", out, *options, status=status)
        return None if status else read_cloud(out), said.err

    return run


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("count_zero.las", [], "all 18,977 are read"),
        ("count_half.las", [], "all 18,977 are read"),
        ("evlr_offset_zero.laz", [], "gives no place"),
        ("field_twice.laz", [], "two fields named"),
        ("no_last_returns.laz", [], "set aside"),
        ("geocentric.laz", [], "geocentric"),
        ("padded_keys.laz", [], "use_eb_vlr"),
        ("false_degrees.laz", ["--set", "unit=metre"], ""),
        ("degrees_no_crs.laz", ["--set", "unit=degree"], ""),
        ("y_up.laz", ["--set", "up=y"], ""),
        *((f"{name}.laz", [], "") for name in ("feet_by_unit_key", "feet_in_record_4224")),
        *((f"{name}.laz", [], "") for name in ("web_mercator", "class_names", "umlaut")),
    ],
)
def test_an_awkward_file_gets_the_labels_of_the_clean_one(label, real_data, name, options, warning):
    clean, _ = label(real_data / "data/awkward/clean.laz")
    out, said = label(real_data / "data/awkward" / name, *options)
    assert (out.fields["preds"] == clean.fields["preds"]).mean() > 0.95
    assert warning in said and "vertical" not in said


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("false_degrees.laz", 2, "--set unit=metre"),
        ("degrees_no_crs.laz", 2, "--set unit=degree"),
        ("y_up.laz", 0, "--set up=y"),
    ],
)
def test_a_doubtful_frame_gets_its_remedy(label, real_data, name, status, message):
    assert message in label(real_data / "data/awkward" / name, status=status)[1]


def test_a_models_own_unit_is_only_a_fallback(trained, tile, tmp_path):
    stored = load_checkpoint(trained)
    replace(stored, config=stored.config.replace(unit="foot", force_unit="foot")).save(
        tmp_path / "m"
    )
    in_feet, expected = Predictor(tmp_path / "m"), Predictor(trained).predict(tile).labels
    assert (in_feet.predict(tile).labels == expected).all()
    bare = replace(tile, xyz=tile.xyz / 0.3048, crs=None)
    assert (in_feet.predict(bare).labels == expected).mean() > 0.99


@pytest.mark.parametrize(
    ("text", "names", "unit"),
    [
        (
            "Point,X,Y,Z\n#1,1.5,2,3\n7,4,5,6\nCP900,7,8,9\n#8,1,1,1\n",
            ["#1", "7", "CP900", "#8"],
            None,
        ),
        (
            'id,x,y,z\n,ft,ft,ft\n"two\nlines",1,2,3\n#4.5,1,2,3\n5",1,2,3\n',
            ["two\nlines", '5"'],
            0.3048,
        ),
        ("id;Easting (ft);Northing (ft);Elevation (ft)\na;1;2;3\n", ["a"], 0.3048),
    ],
)
def test_names_and_units_in_a_table_are_read_and_kept(label, tmp_path, text, names, unit):
    (tmp_path / "a.csv").write_text(text)
    for cloud in (read_cloud(tmp_path / "a.csv"), label(tmp_path / "a.csv")[0]):
        assert next(iter(cloud.fields.values())).tolist() == names
        assert cloud.units == (unit and (unit,) * 3)


def test_points_at_nan_are_kept_and_left_unlabelled(label, tile, tmp_path):
    xyz = tile.xyz - tile.xyz[0]
    write_cloud(tmp_path / "a.ply", Cloud(np.vstack([np.full((5, 3), np.nan), xyz])))
    fields = label(tmp_path / "a.ply")[0].fields
    assert not fields["preds"][:5].any() and not fields["confidence"][:5].any()
    np.testing.assert_array_equal(
        fields["preds"][5:], Predictor("asprs").predict(Cloud(xyz)).labels
    )


def test_linked_folders_are_followed_once_and_other_scans_are_counted(tile, tmp_path, caplog):
    write_cloud(tmp_path / "elsewhere/a.laz", tile[:5])
    (tiles := tmp_path / "tiles").mkdir()
    (tiles / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tiles)
    (tiles / "scan.E57").touch()
    assert find_clouds([tiles]) == [tiles / "linked/a.laz"]
    assert "1 .e57" in caplog.text


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
def test_a_field_that_kpconv_wrote_is_never_truth(cli, label, tile, tmp_path, suffix):
    write_cloud(tmp_path / f"a{suffix}", tile)
    label(tmp_path / f"a{suffix}", "--into", "classification")
    out = tmp_path / f"labelled_a{suffix}"
    assert "mIoU" not in cli("view", out, "--out", tmp_path / "a.html").out
    assert "kpconv wrote" in cli("test", "asprs", out, status=2).err
    assert (
        cli("test", "asprs", out, "--set", "label_field=classification", "--json").json["miou"] == 1
    )


def test_an_earlier_field_of_ours_is_replaced_by_into(cli, label, tile, tmp_path):
    write_cloud(tmp_path / "a.laz", tile)
    first, _ = label(tmp_path / "a.laz", "--into", "mine")
    second, _ = label(tmp_path / "labelled_a.laz", "--into", "mine")
    assert list(second.fields) == list(first.fields)


def test_unclassified_points_are_not_scored_as_other(cli, label, tile, tmp_path):
    tile.fields["classification"][tile.fields["classification"] != 2] = 1
    write_cloud(tmp_path / "a.laz", tile)
    label(tmp_path / "a.laz")
    said = cli("view", tmp_path / "labelled_a.laz", "--out", tmp_path / "a.html")
    assert float(said.out.split()[-1]) > 0.9
    assert cli("test", "asprs", tmp_path / "a.laz", "--json").json["miou"] > 0.9


def neighbours(folder):
    sources = sources_of_files(sorted(folder.iterdir()), [])
    return [len(source.files) - 1 for source in with_footprints(sources, Predictor("asprs").config)]


@pytest.mark.parametrize("fault", ["zero box", "parent's box", "stray", "buffer", "other crs"])
def test_tiles_find_each_other_or_say_why_not(tile, tmp_path, caplog, fault):
    west = tile.xyz[:, 0] < tile.xyz[:, 0].mean()
    parts = [tile[west], tile[~west | (fault == "buffer") & (tile.xyz[:, 0] > tile.xyz[0, 0] + 5)]]
    parts[0].xyz[-1] += 1e5 * (fault == "stray")
    parts[1] = (
        replace(parts[1], crs=pyproj.CRS(32632).to_wkt()) if fault == "other crs" else parts[1]
    )
    for number, part in enumerate(parts):
        write_cloud(path := tmp_path / f"{number}.las", part)
        if fault.endswith("box"):
            box = np.c_[tile.xyz.max(axis=0), tile.xyz.min(axis=0)] * (fault != "zero box")
            path.write_bytes(path.read_bytes()[:179] + box.tobytes() + path.read_bytes()[227:])
    warning = {"buffer": "separate scenes", "other crs": "several coordinate systems"}.get(fault)
    assert neighbours(tmp_path) == [warning is None] * 2
    assert warning in caplog.text if warning else not caplog.text


def test_slurm_does_each_file_once_or_says_why_not(cli, tile, tmp_path, monkeypatch):
    def slurm(**numbers):
        for name, number in numbers.items():
            monkeypatch.setenv(f"SLURM_{name}", str(number))

    slurm(STEP_NUM_TASKS=4, PROCID=3)
    assert choose_shard(None) == (3, 4)
    slurm(STEP_NUM_TASKS=1, PROCID=0, ARRAY_TASK_ID=2, ARRAY_TASK_MIN=1, ARRAY_TASK_COUNT=3)
    write_cloud(tmp_path / "a.laz", tile)
    assert "1 written" in cli("predict", "asprs", tmp_path / "a.laz", "--out", tmp_path / "out").out
    slurm(ARRAY_TASK_MAX=10)
    with pytest.raises(SettingsError, match="has gaps"):
        choose_shard(None)


def test_a_file_that_is_being_written_is_left_alone(tmp_path):
    (tmp_path / ".a.laz.dead.partial").touch()
    with write_atomically(tmp_path / "a.laz") as stream:
        remove_remains(tmp_path / "a.laz")
        stream.write(b"whole")
    assert files_in(tmp_path) == ["a.laz"]


def test_a_full_disk_is_named_for_laz_too(tile):
    class Small(io.BytesIO):
        def write(self, content):
            if self.tell() + len(content) > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    with pytest.raises(OSError, match="No space"):
        las.write(Small(), tile, ".laz")


def test_a_copied_checkpoint_makes_no_folder_a_run(cli, trained, tmp_path):
    for name in ("models/mine.tar", "checkpoints/current_chkp.tar"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(trained / "checkpoints/current_chkp.tar", tmp_path / name)
        (tmp_path / "training.txt").write_text("mine")
        assert "--finetune" in cli("train", "--resume", tmp_path / name, status=2).err
    assert (tmp_path / "training.txt").read_text() == "mine" and len(files_in(tmp_path)) == 3


def test_a_run_that_cannot_continue_says_why_and_is_untouched(cli, trained, survey, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    settings, last = run / "settings.yaml", run / "checkpoints/current_chkp.tar"
    text, stored = settings.read_text(), load_checkpoint(last)
    settings.write_text(later := text.replace("format_version: 2", "format_version: 3"))
    assert "Upgrade" in cli("train", "--resume", run, status=2).err
    assert settings.read_text() == later
    settings.write_text(text)

    replace(stored, config=stored.config.replace(val_data=tmp_path / "gone")).save(last)
    assert "--val PATH" in cli("train", "--resume", run, status=2).err
    assert "PATH..." in cli("test", last, status=2).err
    assert "has finished" in cli("train", "--val", survey / "val", "--resume", run).err
    del stored.progress["optimizer"]
    stored.save(last)
    assert "lacks part" in cli("train", "--resume", run, status=2).err


def test_a_run_killed_before_it_saved_can_be_started_again(cli, trained, survey, tmp_path):
    for name in ("settings.yaml", "training.txt"):
        shutil.copy(trained / name, tmp_path)
    cli("train", survey / "train", *CLASS_OPTIONS, *TINY_OPTIONS, "--epochs", 1, "--out", tmp_path)
    assert len((tmp_path / "training.txt").read_text().splitlines()) == 5


def test_a_checkpoint_with_a_hole_is_refused(tmp_path):
    content = bytearray(load_checkpoint("asprs").path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(ModelError, match="damaged"):
        Predictor(tmp_path / "a.tar")


def test_the_tester_refuses_other_settings_than_the_checkpoints(trained):
    config = load_checkpoint(trained).config.replace(cell_size=0.7)
    with pytest.raises(ModelError, match=r"cell_size=0\.5, not 0\.7"):
        ModelTester(build_network(config), config, trained)


def test_fine_tuning_matches_the_head_by_class(trained):
    old = load_checkpoint(trained)
    config = old.config.replace(classes={"water": 9, "vehicle": 1, "building": 6, "ground": 2})
    load_what_fits(net := build_network(config), config, old)
    assert net.head[2].weight[1:].equal(old.weights["head.2.weight"][[3, 2, 0]])


def test_the_right_pyramid_is_public_and_a_wrong_one_gets_a_warning(tile, caplog):
    stored = load_checkpoint("aerial")
    net, batch = build_network(stored.config).eval(), make_batch([tile], stored.config)
    net.load_state_dict(stored.weights)
    assert (net(batch).argmax(dim=1) == batch.labels).float().mean() > 0.9 and not caplog.text
    pyramid = build_pyramid(batch.points[0], 0.3, cell_growth=stored.config.cell_growth)
    build_network(stored.config)(Batch(batch.features, **vars(pyramid)))
    assert "make_batch" in caplog.text


def test_nan_passes_through_the_max_pool():
    x = torch.tensor([[1.0, torch.nan, 0], [torch.nan, 2, 3], [5, 5, 1]])
    np.testing.assert_array_equal(ops.max_pool(x, torch.tensor([[0, 1, 2]])), [[np.nan, np.nan, 3]])


@pytest.mark.parametrize(
    "settings",
    [
        *({"cell_size": 1e-9}, {"width": 10**6}, {"accumulate": 10**9}),
        *({"neighbor_limits": [10**9] * 5}, {"width": 4096, "width_growth": 4}),
        {"train_data": [Cloud(np.zeros((999, 3)))]},
    ],
)
def test_a_setting_past_its_limit_is_refused_at_once(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))) as refusal:
        Config(**settings)
    assert len(str(refusal.value)) < 250


def test_votes_have_a_limit(tile):
    with pytest.raises(SettingsError, match="at most 1,000"):
        Predictor("asprs").predict(tile, 10**9)


def test_yaml_is_read_as_typed_and_an_edited_network_is_refused(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "classes: {no: [010], null: [08], 1.10: 3}\nmodulated: yes"
    )
    config = Config(**read_settings(path))
    assert config.classes == {"no": [10], "null": [8], "1.10": [3]} and config.modulated
    write_settings(path, config)
    assert Config(**read_settings(path)) == config
    path.write_text(path.read_text().replace(f"network: {config.network}", "network: kpconvx"))
    with pytest.raises(SettingsError, match="--set network=kpconvx"):
        read_settings(path)


@pytest.mark.parametrize(("suffix", "code"), [(".ply", -1), (".laz", 12)])
def test_no_label_and_overlap_are_not_classes(tile, tmp_path, suffix, code):
    codes = np.where(np.arange(len(tile)) % 5, tile.fields["classification"].astype(int), code)
    for split, part in (("train", slice(0, 4000)), ("val", slice(4000, None))):
        write_cloud(
            tmp_path / split / f"a{suffix}", Cloud(tile.xyz, {"classification": codes})[part]
        )
    config, _, _ = prepare_tiny(tmp_path, classes={})
    assert {first for first, *_ in config.classes.values()} <= {c for (c,) in CLASSES.values()}


def test_names_in_other_alphabets_survive(cli, tile, tmp_path):
    write_cloud(tmp_path / "a.ply", Cloud(tile.xyz, {"высота": tile.fields["classification"]}))
    assert list(read_cloud(tmp_path / "a.ply").fields) == ["высота"]
    options = ["--label-field", "высота", "--class", "地面=2", "--class", "建筑=6"]
    said = cli("view", tmp_path / "a.ply", "--out", tmp_path / "a.png", *options)
    assert said.err.count("Warning") == said.err.count("lacks some letters") == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It caps memory as Linux does.")
def test_damaged_files_give_a_result_or_one_message():
    assert "refused" in python(ROOT / "tests/fuzz.py", 15, 100_000).stdout
