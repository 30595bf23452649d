"""Products of a supplier's own classes, from the command and from Python."""

import runpy
from dataclasses import replace

import laspy
import numpy as np
import pytest
from helpers import ROOT
from test_delivery import KINDS, US_FOOT, read_raster, save_las

from kpconv import Cloud, Predictor, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.errors import DataError
from kpconv.products import heights_above_ground, make_rasters

LAND = simulate_survey(5, size=30, density=5)
GROUND = np.flatnonzero(LAND.fields["classification"] == 2)


def with_codes(codes):
    return replace(LAND, fields=LAND.fields | {"classification": codes})


def test_keep_all_changes_no_class_and_runs_no_model(cli, tmp_path, monkeypatch):
    codes = LAND.fields["classification"].copy()
    codes[GROUND[:6]] = 0, 1, 3, 7, 12, 70
    write_cloud(tmp_path / "a.laz", with_codes(codes))
    monkeypatch.delattr("kpconv.inference.predictor.load_engine")
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--keep", "all")
    before, after = (read_cloud(tmp_path / name).fields for name in ("a.laz", "out/laz/a.laz"))
    assert np.abs(after.pop("HeightAboveGround")[GROUND]).mean() < 0.05
    np.testing.assert_equal(after, before)
    # They are still the supplier's classes, and so a truth to train on.
    (file,) = cli("inspect", tmp_path / "out/laz", "--json").json["files"]
    assert (file["classes"]["ground"], file["predicted"]) == (len(GROUND) - 6, {})


@pytest.mark.parametrize("keep", [[], ["--keep", "none"]])
def test_a_supplied_ground_is_all_the_ground(cli, tmp_path, keep):
    las = save_las(tmp_path / "a.las", LAND, "1.2", 1)
    las.classification[:] = 1
    las.classification[GROUND[::4]], las.classification[GROUND[2::4]] = 2, 8
    las.write(tmp_path / "a.las")
    cli("deliver", tmp_path / "a.las", "--out", tmp_path / "out", "--ground", "supplied", *keep)
    codes, truth = (
        laspy.read(tmp_path / "out/laz/a.laz").classification,
        LAND.fields["classification"],
    )
    assert np.array_equal(np.flatnonzero(codes == 2), GROUND[::2])
    assert (codes[GROUND[1::2]] == 1).mean() > 0.9 and np.isin(
        codes[truth == 5], [3, 4, 5]
    ).mean() > 0.9


@pytest.mark.parametrize("option", [["--keep", "all"], ["--ground", "supplied"]])
def test_raw_tiles_have_no_ground_to_keep(cli, tmp_path, option):
    save_las(tmp_path / "a.laz", LAND)
    said = cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", *option, status=2)
    assert f"Leave out {' '.join(option)}" in said.err and not (tmp_path / "out/laz").exists()


@pytest.mark.parametrize(("code", "unit"), [(32631, 1), (2263, US_FOOT)])
def test_python_gives_the_commands_heights_and_rasters(cli, tmp_path, code, unit):
    las = save_las(tmp_path / "a.laz", LAND, crs=f"EPSG:{code}", unit=unit)
    las.classification = LAND.fields["classification"]
    las.write(tmp_path / "a.laz")
    cli("deliver", tmp_path / "a.laz", "--out", tmp_path / "out", "--keep", "all")
    cloud, delivered = read_cloud(tmp_path / "a.laz"), read_cloud(tmp_path / "out/laz/a.laz")
    np.testing.assert_array_equal(
        heights_above_ground(cloud), delivered.fields["HeightAboveGround"]
    )
    rasters = make_rasters(replace(cloud, fields={}), LAND.fields["classification"])
    for kind in KINDS:
        values, transform = read_raster(tmp_path / f"out/{kind}/a.tif")
        np.testing.assert_array_equal(getattr(rasters, kind), values.filled(np.nan))
        assert rasters.transform == transform
    assert rasters.crs == cloud.crs


def test_python_names_what_is_missing():
    with pytest.raises(DataError, match="no point classified as ground"):
        heights_above_ground(Cloud(LAND.xyz))
    with pytest.raises(DataError, match="a code for each"):
        make_rasters(LAND, np.full(5, 2))
    xyz = np.vstack([LAND.xyz[GROUND], [np.nan] * 3])
    heights = heights_above_ground(Cloud(xyz), np.full(len(xyz), 2))
    assert np.isnan(heights[-1]) and np.abs(heights[:-1]).max() < 0.5


def test_the_pdal_example_fills_the_classes_and_the_heights():
    names = {"Intensity": "intensity", "ReturnNumber": "return_number"}
    names |= {"NumberOfReturns": "number_of_returns"}
    ins = dict(zip("XYZ", LAND.xyz.T, strict=True)) | {a: LAND.fields[b] for a, b in names.items()}
    ins["Classification"], outs = np.zeros(len(LAND), np.uint8), {}
    assert runpy.run_path(ROOT / "examples/pdal_stage.py")["classify"](ins, outs) is True
    labels = Predictor("asprs").predict(with_codes(ins["Classification"])).labels
    np.testing.assert_array_equal(outs["Classification"], labels)
    np.testing.assert_array_equal(outs["HeightAboveGround"], heights_above_ground(LAND, labels))
