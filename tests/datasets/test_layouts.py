"""The benchmarks that come in more than one layout."""

import h5py
import numpy as np
import pytest

from kpconv import Cloud, Config, write_cloud
from kpconv.data.shapes import ShapeSubsampler
from kpconv.datasets.registry import BENCHMARKS
from kpconv.datasets.simulated_layouts import solid
from kpconv.errors import DataError

MODELNET, OAKLAND = BENCHMARKS["ModelNet40"], BENCHMARKS["Oakland"]
KINDS = {"bottle": [0.2, 0.3, 0.9], "glass_box": [0.9, 0.5, 0.3]}
LAYOUTS = {"text": "y", "hdf5": "y", "folders_z": "z", "folders_y": "y"}


@pytest.fixture(scope="module")
def modelnet(tmp_path_factory):
    """The same two shapes in each layout, in both splits."""
    root, rng = tmp_path_factory.mktemp("modelnet"), np.random.default_rng(0)
    upright = [solid("box", 50, rng) * [*size, 1, 1, 1] for size in KINDS.values()]
    z_up = np.round(np.array(upright) * 64) / 64
    y_up = z_up[:, :, [0, 2, 1, 3, 5, 4]]
    for folder, file in (("text", "modelnet40_shape_names.txt"), ("hdf5", "shape_names.txt")):
        (root / folder).mkdir()
        (root / folder / file).write_text("\n".join(KINDS))
    for split, number in (("train", "0001"), ("test", "0002")):
        (root / f"text/modelnet40_{split}.txt").write_text(" ".join(f"{k}_{number}" for k in KINDS))
        with h5py.File(root / f"hdf5/ply_data_{split}0.h5", "w") as file:
            file["data"], file["normal"] = np.split(y_up.astype(np.float32), 2, axis=2)
            file["label"] = np.array([[0], [1]], np.uint8)
        for place, kind in enumerate(KINDS):
            (root / "text" / kind).mkdir(exist_ok=True)
            np.savetxt(root / f"text/{kind}/{kind}_{number}.txt", y_up[place], delimiter=",")
            for folder, rows in (("folders_z", z_up[place]), ("folders_y", y_up[place])):
                normals = dict(zip(("nx", "ny", "nz"), rows[:, 3:].T, strict=True))
                write_cloud(root / folder / kind / split / "a.ply", Cloud(rows[:, :3], normals))
    return root, z_up


@pytest.mark.parametrize("trained_on", LAYOUTS)
@pytest.mark.parametrize("scored_on", LAYOUTS)
def test_modelnet_stands_upright_in_any_layout(modelnet, trained_on, scored_on):
    root, z_up = modelnet
    given = Config(train_data=root / trained_on, features="one,normals", cell_size=0.001)
    config = MODELNET.propose(given)
    assert (config.up, list(config.classes)) == (LAYOUTS[trained_on], list(KINDS))
    sources = MODELNET.sources(config.replace(train_data=root / scored_on), "test")
    assert len({source.name for source in sources}) == 2
    for label, (cells, _) in enumerate(ShapeSubsampler(config, True).subsample_all(sources)):
        rows = np.hstack([cells.xyz, cells.channels])[cells.point_cells]
        np.testing.assert_array_equal(rows, z_up[label])
        assert set(cells.truth) == {label}


def test_a_damaged_hdf5_file_is_named(tmp_path):
    (tmp_path / "ply_data_train0.h5").write_bytes(b"not HDF5")
    with pytest.raises(DataError, match=r"ply_data_train0\.h5 is damaged"):
        MODELNET.sources(MODELNET.propose(Config(train_data=tmp_path)), "train")


def test_oaklands_native_files_have_the_classes_and_the_splits_of_ours(real_data, tmp_path):
    config = OAKLAND.propose(Config(train_data=real_data / "data/streets"))
    splits = [OAKLAND.sources(config, split) for split in ("train", "val", "test")]
    assert [len(sources) for sources in splits] == [1, 1, 15]
    (ours,) = splits[1][0].read()
    ours = ours[::50]
    rows = np.column_stack([ours.xyz, ours.fields["fine_label"], np.full(len(ours), 2)])
    np.savetxt(tmp_path / "oakland_part3_am.xyz_label_conf", rows, "%.2f", header="x y z label")
    (source,) = OAKLAND.sources(config.replace(train_data=tmp_path), "val")
    (native,) = source.read()
    np.testing.assert_allclose(native.xyz, ours.xyz, atol=0.006)
    for codes in config.classes.values():
        is_ours = ours.fields["classification"] == codes[0]
        assert is_ours.any() and (np.isin(native.fields["label"], codes) == is_ours).all()
