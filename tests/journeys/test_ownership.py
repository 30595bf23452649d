"""No command ever replaces a user's work."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import laspy
import numpy as np
import pytest
import rasterio
from helpers import edits_for, run_any
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from kpconv import read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey

LAND = simulate_survey(5, size=24, density=2)
WEST = LAND.xyz[:, 0] < LAND.xyz[:, 0].mean()


def edit_elsewhere(path):
    """As another program would: it keeps our marks and tags."""
    if path.suffix == ".laz":
        las = laspy.read(path)
        las.classification = np.roll(las.classification, 1)
        las.user_data = np.asarray(las.user_data) + 1
        las.write(path)
    elif path.suffix == ".tif":
        with rasterio.open(path, "r+") as tiff:
            tiff.write(tiff.read() + 1)
    else:
        path.write_bytes(path.read_bytes() + b"<p>Checked.</p>")
    return work_in(path)


def work_in(path):
    """All that a user may have changed. A delivered tile's heights follow its classes."""
    if path.suffix != ".laz":
        return path.read_bytes()
    cloud = read_cloud(path)
    fields = {name: values.tobytes() for name, values in cloud.fields.items()}
    return fields | {"xyz": cloud.xyz.tobytes(), "HeightAboveGround": None}


@pytest.fixture
def tiles(tmp_path):
    write_cloud(tmp_path / "in/a.laz", LAND[WEST])
    write_cloud(tmp_path / "in/b.laz", LAND[~WEST])
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("command", "name"),
    [(["deliver"], "dtm/a.tif"), (["predict", "aerial"], "a.laz")],
)
def test_an_edited_output_survives_every_later_run(cli, tiles, tmp_path, command, name):
    command = [*command, tiles, "--out", tmp_path / "out"]
    cli(*command)
    edited = edit_elsewhere(tmp_path / "out" / name)
    assert "1 already done, 1 left alone" in cli(*command).out
    other = ["--bands", "1,3"] if command[0] == "deliver" else ["--votes", 2]
    assert "has changed since kpconv wrote it" in cli(*command, *other, status=2).err
    assert work_in(tmp_path / "out" / name) == edited


def test_corrections_are_never_replaced(cli, tiles, tmp_path):
    predicted, corrected = tmp_path / "p.laz", tmp_path / "c.laz"
    for _ in range(2):  # An untouched prediction is.
        cli("predict", "aerial", tiles / "a.laz", "--out", predicted)
    apply = ["apply", edits_for(predicted), predicted, "--out", corrected]
    cli(*apply)
    content = corrected.read_bytes()
    cli(*apply, status=2)
    cli("predict", "aerial", tiles / "a.laz", "--out", corrected, status=2)
    shutil.copy(corrected, predicted)
    cli("predict", "aerial", tiles / "a.laz", "--out", predicted, status=2)
    assert corrected.read_bytes() == predicted.read_bytes() == content


def test_another_file_of_the_same_name_does_not_replace_a_delivered_one(cli, tiles, tmp_path):
    cli("deliver", tiles / "a.laz", "--out", out := tmp_path / "out")
    first = (out / "laz/a.laz").read_bytes()
    write_cloud(tmp_path / "other/a.laz", LAND[~WEST])
    assert "same name" in cli("deliver", tmp_path / "other", "--out", out, status=2).err
    assert (out / "laz/a.laz").read_bytes() == first


def test_a_project_that_has_moved_is_still_done(cli, tiles, tmp_path):
    cli("deliver", tiles, "--out", tmp_path / "out")
    for name in ("in", "out"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name, copy_function=shutil.copyfile)
    said = cli("deliver", tmp_path / "moved/in", "--out", tmp_path / "moved/out")
    assert "0 delivered, 2 already done" in said.out


def test_a_stroke_leaves_kept_noise_and_withheld_points(cli, tmp_path):
    codes, withheld = np.zeros((2, len(LAND)), np.uint8)
    ground = np.flatnonzero(LAND.fields["classification"] == 2)
    codes[ground[:10]], codes[ground[10:20]], withheld[ground[20:30]] = 70, 7, 1
    fields = LAND.fields | {"classification": codes, "withheld": withheld}
    write_cloud(tmp_path / "a.laz", replace(LAND, fields=fields))
    predicted = tmp_path / "p.laz"
    cli("predict", "aerial", tmp_path / "a.laz", "--out", predicted, "--into", "classification")
    said = cli("apply", edits_for(predicted), predicted, "--out", tmp_path / "c.laz")
    before, after = (read_cloud(tmp_path / n).fields["classification"] for n in ("p.laz", "c.laz"))
    assert after[ground[:30]].tolist() == [70] * 10 + [7] * 10 + [0] * 10
    assert np.array_equal(after == 23, before == 2)
    assert f"{(before == 2).sum():,} points changed" in said.out


def test_a_tables_own_preds_and_confidence_are_kept(cli, tmp_path):
    table = np.c_[LAND.xyz, np.full(len(LAND), 77), np.full(len(LAND), 0.5)]
    np.savetxt(tmp_path / "a.csv", table, "%.2f", ",", header="x,y,z,preds,confidence", comments="")
    cli("predict", "aerial", tmp_path / "a.csv", "--out", tmp_path / "b.csv")
    cli("predict", "aerial", tmp_path / "b.csv", "--out", tmp_path / "c.csv")
    fields = read_cloud(tmp_path / "c.csv").fields
    assert list(fields) == ["preds", "confidence", "kp_preds", "kp_confidence"]
    assert (fields["preds"] == 77).all()


class OneFolder(RuleBasedStateMachine):
    """Commands, other programs and interruptions take turns, and `work` is what the user made."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.tiles, self.out, self.work = self.root / "in", self.root / "out", {}
        write_cloud(self.tiles / "a.laz", LAND[WEST])
        write_cloud(self.tiles / "b.laz", LAND[~WEST])
        self.deliver("0.5,2", None)

    def teardown(self):
        shutil.rmtree(self.root)

    def pick(self, number, *suffixes):
        files = [file for file in sorted(self.out.rglob("*")) if file.suffix in suffixes]
        files = [file for file in files if ".kpconv" not in file.parts]
        return files[number % len(files)] if files else None

    def run(self, renames, *command):
        """The process is stopped at its next rename after that many."""
        rename, done = Path.replace, []

        def rename_or_stop(path, target):
            if len(done) == renames:
                raise KeyboardInterrupt
            done.append(target)
            return rename(path, target)

        with mock.patch.object(Path, "replace", rename_or_stop):
            status = run_any(*command).status
        assert status in (0, 2, 130)
        return status

    stops = st.sampled_from([None, None, 0, 1, 3, 7])

    @rule(bands=st.sampled_from(["0.5,2", "1,3"]), stop=stops)
    def deliver(self, bands, stop):
        status = self.run(stop, "deliver", self.tiles, "--out", self.out, "--bands", bands)
        assert status != 2 or self.work or (self.out / "laz/.kpconv-manifest.jsonl").exists()

    @rule(folder=st.sampled_from(["laz", "."]), votes=st.integers(1, 2), stop=stops)
    def predict_the_folder(self, folder, votes, stop):
        self.run(
            stop, "predict", "aerial", self.tiles, "--out", self.out / folder, "--votes", votes
        )

    @rule(number=st.integers(0, 9), stop=stops)
    def predict_one_file(self, number, stop):
        target = self.pick(number, ".laz") or self.out / "a.laz"
        self.run(stop, "predict", "aerial", self.tiles / "a.laz", "--out", target)

    @rule(source=st.integers(0, 9), number=st.integers(0, 9), is_copied=st.booleans(), stop=stops)
    def apply(self, source, number, is_copied, stop):
        if (viewed := self.pick(source, ".laz")) is None:
            return
        target = self.pick(number, ".laz")
        out = self.root / f"corrected_{len(list(self.root.iterdir()))}.laz" if is_copied else target
        if self.run(stop, "apply", edits_for(viewed, self.root), viewed, "--out", out) == 0:
            self.invariant_holds()
            if is_copied:
                shutil.copy(out, target)
            self.work[target] = work_in(target)

    @rule(number=st.integers(0, 19))
    def edit_in_another_program(self, number):
        if file := self.pick(number, ".laz", ".tif", ".html"):
            self.work[file] = edit_elsewhere(file)

    @rule(number=st.integers(0, 19))
    def delete_an_output(self, number):
        if (file := self.pick(number, ".laz", ".tif")) and file not in self.work:
            file.unlink()

    @rule(size=st.integers(300, 500))
    def change_an_input(self, size):
        write_cloud(self.tiles / "a.laz", LAND[WEST][:size])

    @invariant()
    def invariant_holds(self):
        for file, content in list(self.work.items()):
            if file.suffix == ".html":  # A report is made anew, and an edited one set aside.
                assert any(content in page.read_bytes() for page in self.out.glob("*.html"))
            else:
                assert work_in(file) == content


@pytest.mark.slow
def test_no_edit_is_lost_in_any_order_of_commands():
    run_state_machine_as_test(OneFolder, settings=settings(max_examples=12, stateful_step_count=14))


def test_the_manifest_names_no_folder_outside(cli, tiles, tmp_path):
    cli("deliver", tiles, "--out", tmp_path / "out")
    lines = (tmp_path / "out/.kpconv-manifest.jsonl").read_text().split("\n")
    assert {json.loads(line)["format_version"] for line in lines if line} == {2}
    for file in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert bytes(tmp_path) not in file.read_bytes()


def test_only_deliver_replaces_a_part_of_a_delivery(cli, tiles, tmp_path):
    cli("deliver", tiles, "--out", out := tmp_path / "out")
    for command in (
        ["predict", "aerial", tiles, "--out", out / "laz"],
        ["predict", "aerial", tiles / "a.laz", "--out", out / "laz/a.laz"],
        ["view", tiles / "a.laz", "--out", out / "report.html"],
    ):
        assert "is part of the delivery" in cli(*command, status=2).err
    assert "2 already done" in cli("deliver", tiles, "--out", out).out


def test_overviews_of_a_replaced_raster_are_set_aside(cli, tiles, tmp_path):
    cli("deliver", tiles, "--out", out := tmp_path / "out")
    (out / "dtm/a.tif.ovr").write_text("of the old terrain")
    cli("deliver", tiles, "--out", out, "--resolution", 2)
    assert [file.name for file in out.glob("dtm/a.tif.*")] == ["a.tif.ovr.earlier-1"]


def test_a_renamed_input_is_counted_once(cli, tiles, tmp_path):
    cli("deliver", tiles, "--out", out := tmp_path / "out")
    (tiles / "a.laz").rename(tiles / "west.laz")
    assert "a is the same tile as west" in cli("deliver", tiles, "--out", out).err
    assert f"2 of 2 tiles are delivered, with {len(LAND):,}" in (out / "report.html").read_text()


def test_later_calls_keep_the_control_points_and_the_units(cli, tiles, tmp_path):
    command = ["deliver", tiles, "--out", tmp_path / "out", "--set", "z_unit=foot"]
    cli(*command)
    ground = LAND.xyz[LAND.fields["classification"] == 2][::50]
    np.savetxt(tmp_path / "control.csv", np.c_[range(len(ground)), ground], delimiter=",")
    said = cli(*command, "--control", tmp_path / "control.csv", "--set", "columns=id,x,y,z")
    assert "2 already done" in said.out and "RMSE" in said.out
    assert cli(*command).out == said.out
    assert cli(*command[:-2]).out == said.out
    assert "2 delivered" in cli(*command[:-1], "default").out
