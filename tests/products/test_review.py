"""What a delivery and a test say should be looked at: places, codes and control points."""

import html
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from test_remaking import CORNER, SHED, a_strip

from kpconv import Cloud, read_cloud, write_cloud
from kpconv.datasets.simulator import simulate_survey
from kpconv.io.geopackage import read_points
from kpconv.products.blunders import find_blunders
from kpconv.products.control import read_control
from kpconv.products.doubts import Doubts
from kpconv.products.points import POINT

X, Y = np.indices((240, 240)) * 0.5 - 60
RADIUS = np.hypot(X, Y)


def blunders_of(z, is_measured=True):
    return find_blunders(z + 0.3 * X + 0.1 * Y, np.full(z.shape, True) & is_measured, 0.5)


@pytest.mark.parametrize("height", [3.8, -3.8, 0.8])
@pytest.mark.parametrize("sides", [(0.1, 0.1), (2, 2), (8, 5)])
def test_a_step_on_all_sides_is_a_blunder_on_any_slope(height, sides):
    blunders = blunders_of(height * ((np.abs(X) < sides[0]) & (np.abs(Y) < sides[1])))
    assert [blunder.height for blunder in blunders] == [pytest.approx(height, abs=0.3)]
    assert (np.abs(blunders[0].middle - 120) / 2 <= np.add(sides, 0.5)).all()


def test_a_patch_of_ground_in_the_middle_of_a_roof_is_a_bump():
    cone = 6 * np.clip((14 - RADIUS) / 12, 0, 1)  # as the triangles span the rest of the roof
    (bump,) = blunders_of(cone, (RADIUS < 2) | (RADIUS > 14))
    assert bump.height == pytest.approx(6, abs=0.5)


@pytest.mark.parametrize(
    "land",
    [
        10 * np.exp(-((RADIUS / 15) ** 2)),
        4.0 * (X > 0),
        3.0 * (np.abs(X) < 3),
        -2.0 * (np.abs(Y) < 1),
    ],
    ids=["hill", "terrace", "bank", "ditch"],
)
def test_landforms_are_no_blunders(land):
    assert blunders_of(land) == []


def rows_in(page):
    rows = re.findall(r"<tr.*?</tr>", page)
    cells = (re.findall(r"<t[dh].*?>(.*?)</t[dh]>", row) for row in rows)
    return [[html.unescape(re.sub(r"<.*?>", " ", cell)) for cell in row] for row in cells]


@pytest.fixture(scope="module")
def report(cli, tmp_path_factory):
    """A wood stands on the tile b, whose surveyed heights are worse. Some of c has the code 70."""
    folder, tiles = tmp_path_factory.mktemp("report"), a_strip()
    ground, crowns = tiles["b"].xyz, tiles["b"].xyz + np.array([0, 0, 9])
    tiles["b"] = Cloud(
        np.vstack([ground, crowns]), {"classification": np.repeat([2, 5], len(ground))}
    )
    tiles["c"].fields["classification"][:38] = 70
    for name, cloud in tiles.items():
        write_cloud(folder / f"in/{name}.laz", cloud)
    points = {f"{n:03}": (5 + n, 0.05) for n in range(35)}
    points |= {f"<W{n}>": (80 + n, 0.3) for n in range(5)} | {"VVA7": (45, 0.3), "off": (-900, 0)}
    rows = [
        f"{name},{CORNER[0] + x},{SHED[1]},{CORNER[2] + x / 10 - e}\n"
        for name, (x, e) in points.items()
    ]
    (folder / "control.csv").write_text("Point,Easting,Northing,Elevation\n" + "".join(rows))
    command = ["deliver", folder / "in", "--out", folder / "out", "--keep", "all"]
    cli(*command, "--control", folder / "control.csv")
    return folder / "out", cli(*command).out, (folder / "out/report.html").read_text()


def test_a_bump_is_listed_marked_on_both_maps_and_has_its_command(report):
    out, _, page = report
    xy, places = read_points(out / "review.gpkg", "places")
    assert (places["rank"].tolist(), places["kind"].tolist()) == ([1], ["bump"])
    assert (np.abs(xy[0] - SHED) < 3).all() and places["cost"][0] == pytest.approx(35 * 3.8**2, 0.4)
    *words, left, bottom, right, top, _, _ = shlex.split(places["command"][0])
    assert words == ["kpconv", "view", "laz", "--box"]
    assert float(left) < SHED[0] - 3 < SHED[0] + 3 < float(right) < float(left) + 50
    assert float(bottom) < SHED[1] - 3 < SHED[1] + 3 < float(top)
    assert 'id="place-1"' in page and "A bump of 3.8 m" in page and places["command"][0] in page
    marks = re.findall(r'href="#place-1".*?left:([\d.]+)%;top:([\d.]+)%', page)
    assert len(marks) == 2
    np.testing.assert_allclose(
        np.float64(marks[0]), 100 * ([0, 1] + [1, -1] * (xy[0] - CORNER[:2]) / [580, 40]), atol=1.5
    )


def test_a_kept_code_is_explained_in_a_row_of_its_own(report):
    (row,) = (row for row in rows_in(report[2]) if row[0] == "70")
    assert row[1].startswith("The supplier's own code") and row[2] == "38"


def test_every_control_point_keeps_its_name_and_the_covers_are_scored_apart(report):
    _, said, page = report
    rows = {row[0]: row for row in rows_in(page)}
    assert all(rows[f"{n:03}"][4] == "open" for n in range(35)) and "<W" not in page
    assert {rows[name][4] for name in ("<W0>", "<W4>", "VVA7")} == {"vegetated"}
    assert rows["off"][-1] == "no terrain here"
    for title, count, rmse in (("Open (NVA)", 35, 0.05), ("Vegetated (VVA)", 6, 0.3)):
        assert (int(rows[title][1]), float(rows[title][2])) == (
            count,
            pytest.approx(rmse, abs=0.005),
        )
    assert re.search(r"\(NVA\): RMSE 0.0\d\d at 35 of them\.\n.*at 6 of them; .* asks for 30", said)


@pytest.mark.parametrize(
    ("table", "names", "covers"),
    [
        ("x,y,z\n1,2,3\n", ["1"], [""]),
        (
            "id;x;y;z;Land cover\n1.10;1;2;3;Non-vegetated\n7;4;5;6;Tall grass\n",
            ["1.10", "7"],
            ["open", "vegetated"],
        ),
        (
            "mark,x,y,z,type\nWood Lane,1,2,3,nail\nNVA_2,4,5,6,VVA\n",
            ["Wood Lane", "NVA_2"],
            ["", "vegetated"],
        ),
    ],
)
def test_a_surveyors_table_gives_names_and_covers(tmp_path, table, names, covers):
    (tmp_path / "a.csv").write_text(table)
    fields = read_control(tmp_path / "a.csv", []).fields
    assert (fields["name"].tolist(), fields["cover"].tolist()) == (names, covers)


def test_a_suppliers_mistakes_are_the_first_places_and_each_is_one_object(cli, tmp_path):
    land = simulate_survey(4, size=50, density=5)
    codes, middles = land.fields["classification"].copy(), []
    for right, wrong in ((6, 2), (2, 6), (5, 6)):
        own = land.xyz[codes == right, :2]
        middles.append(own[np.linalg.norm(own - own.mean(axis=0), axis=1).argmin()])
        is_near = np.linalg.norm(land.xyz[:, :2] - middles[-1], axis=1) < 3
        codes[is_near & (land.fields["classification"] == right)] = wrong
    land, is_west = (
        replace(land, fields=land.fields | {"classification": codes}),
        land.xyz[:, 0] < middles[0][0],
    )
    write_cloud(tmp_path / "in/west side.laz", land[is_west])
    write_cloud(tmp_path / "in/east.laz", land[~is_west])

    said = cli("test", "asprs", tmp_path / "in", "--places", tmp_path / "a.gpkg").out
    xy, places = read_points(tmp_path / "a.gpkg", "places")
    distances = np.linalg.norm(xy[:3, None] - middles, axis=2)
    assert (distances.min(axis=0) < 3).all() and (np.diff(places["cost"]) <= 0).all()
    roof = distances[:, 0].argmin()
    assert "labelled ground, and the model takes them for building" in places["description"][roof]
    assert places["command"][roof] in said
    assert all(len(read_cloud(path)) for path in shlex.split(places["command"][roof])[2:4])


def test_places_never_replace_a_users_file(cli, survey, tmp_path):
    (tmp_path / "a.gpkg").write_text("mine")
    command = ["test", "asprs", survey / "val", "--places"]
    assert "may be your own work" in cli(*command, tmp_path / "a.gpkg", status=2).err
    assert "must end in .gpkg" in cli(*command, tmp_path / "a.csv", status=2).err


def test_a_single_doubtful_point_is_named_in_the_singular():
    doubts, points = Doubts(), np.array([((0, 0, 0), 2, False, True)], POINT)
    doubts.add(points, np.array([0.5]), 1)
    assert "unsure of 1 point, which" in doubts.places(1, 1, {})[0].description
