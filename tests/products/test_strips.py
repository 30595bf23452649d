"""A delivery says where flight strips put the same ground at different heights."""

import re

import numpy as np
import pytest
from test_remaking import CORNER, correct

from kpconv import Cloud, write_cloud
from kpconv.io.geopackage import read_points
from kpconv.products.points import as_classified
from kpconv.products.strips import GroundSamples, steps_between, steps_within

FOOT = 0.3048


def strip(number, west, east, lift=0.0, slope=0.1, density=2, shift=0.0):
    """Rolling ground, 100 m from south to north."""
    rng = np.random.default_rng([number, int(west)])
    x, y = rng.uniform([west, 0], [east, 100], (int(density * 100 * (east - west)), 2)).T
    z = slope * x + 0.5 * np.sin(y / 12) + rng.normal(lift, 0.03, len(x))
    fields = {"classification": np.full(len(x), 2), "point_source_id": np.full(len(x), number)}
    return Cloud(CORNER + np.c_[x + shift, y, z], fields)


def joined(*clouds):
    fields = {name: np.concatenate([c.fields[name] for c in clouds]) for name in clouds[0].fields}
    return Cloud(np.vstack([cloud.xyz for cloud in clouds]), fields)


def samples_of(*chunks, scales=(1, 1)):
    samples = GroundSamples()
    for cloud in chunks:
        samples.add(as_classified(cloud), scales, cloud.fields["point_source_id"])
    return samples


def steps_in(out):
    _, places = read_points(out / "review.gpkg", "places")
    return places["description"][places["kind"] == "step"].tolist()


@pytest.mark.parametrize("density", [0.3, 10])
@pytest.mark.parametrize(("lift", "upper", "lower"), [(0.6, 8, 7), (-0.15, 7, 8)])
def test_a_step_has_its_height_its_side_and_its_place(lift, upper, lower, density):
    pair = strip(7, 0, 90, density=density), strip(8, 50, 140, lift, density=density)
    (step,) = steps_within(samples_of(*pair), 1)
    assert step.description.startswith(f"The ground of strip {upper} lies ")
    assert float(re.search(r"(\S+) m above", step.description)[1]) == pytest.approx(
        abs(lift), abs=0.011
    )
    assert f"that of strip {lower}," in step.description and 50 < step.x - CORNER[0] < 90
    assert step.cost == pytest.approx(4000 * lift**2, rel=0.25)


def test_the_order_of_the_points_and_their_units_change_nothing():
    cloud = joined(strip(1, 0, 90), strip(2, 50, 140, 0.3))
    (whole,) = steps_within(samples_of(cloud), 1)
    chunks = np.array_split(np.random.default_rng(0).permutation(len(cloud)), 7)
    assert steps_within(samples_of(*(cloud[rows] for rows in chunks)), 1) == [whole]
    for scales in ((FOOT, FOOT), (1, FOOT)):
        in_feet = Cloud(cloud.xyz / [scales[0], *scales], cloud.fields)
        (step,) = steps_within(samples_of(in_feet, scales=scales), scales[0])
        assert step.description == whole.description
        assert step.x * scales[0] == pytest.approx(whole.x)


@pytest.mark.parametrize(
    "pair",
    [
        (strip(1, 0, 90), strip(2, 50, 140, 0.05)),
        (strip(1, 0, 90, slope=0.8), strip(2, 50, 140, slope=0.8, shift=0.3)),
        (strip(1, 0, 52), strip(2, 52, 140, 1)),
        (strip(1, 0, 90), strip(2, 50, 140, 1)[:0]),
    ],
    ids=["in tolerance", "shifted on a hillside", "either side of a wall", "no ground"],
)
def test_what_is_no_step(pair):
    assert steps_within(samples_of(*pair), 1) == []
    files = {"a": samples_of(pair[0]), "b": samples_of(pair[1])}
    assert steps_between(files, 1) == {"a": [], "b": []}


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("options", [["--keep", "all"], []], ids=["as classified", "labelled"])
def test_strips_in_files_of_their_own_are_compared_until_one_is_mended(
    cli, tmp_path, options, shards
):
    def deliver():
        for shard in range(shards):
            cli("deliver", tmp_path / "in", "--out", out, "--shard", f"{shard}/{shards}", *options)
        return steps_in(out)

    out = tmp_path / "out"
    write_cloud(tmp_path / "in/east.laz", strip(0, 50, 140, 0.3))
    write_cloud(tmp_path / "in/west.laz", strip(0, 0, 90))
    assert deliver() == ["The ground of east lies 0.30 m above that of west, over about 4,000 m²."]
    write_cloud(tmp_path / "in/east.laz", strip(0, 50, 140))
    assert deliver() == []


def test_a_step_is_said_first_and_outlasts_a_correction(cli, tmp_path):
    write_cloud(tmp_path / "in/a.laz", joined(strip(1, 0, 90), strip(2, 50, 140, 0.3)))
    command = "deliver", tmp_path / "in", "--out", tmp_path / "out", "--keep", "all"
    remark = "Flight strips disagree in one place, in a. The ground of strip 2 lies 0.30 m above"
    assert remark in cli(*command).out
    correct(tmp_path / "out/laz/a.laz")
    assert remark in cli(*command).out
    page = (tmp_path / "out/report.html").read_text()
    assert page.index(remark) < page.index("<h2>")


def test_real_strips_that_agree_have_no_step_and_moved_ones_have(cli, real_data, tmp_path):
    data = real_data / "data"
    cli("deliver", data / "aerial/amsterdam", "--out", tmp_path / "sound", "--keep", "all")
    assert steps_in(tmp_path / "sound") == []
    cli("deliver", data / "awkward/surveys/strips_apart", "--out", tmp_path / "apart")
    (step,) = steps_in(tmp_path / "apart")
    assert float(re.search(r"(\S+) m above", step)[1]) == pytest.approx(0.6, abs=0.02)
