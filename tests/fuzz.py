"""Damages small files at random. Each must give a result or one message, quickly.

For a long run: make fuzz ARGS="SECONDS [SEED]"
"""

import faulthandler
import logging
import re
import resource
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pypcd4
from test_correcting import save_edits
from test_las_bytes import FEET, OWN_PROJECTION, describe, geo_keys, las_bytes, random_rows, record

from kpconv import Cloud, Config, KPConvError, read_cloud, write_cloud
from kpconv.io.additions import Additions
from kpconv.io.files import write_atomically
from kpconv.io.formats import writable_name, write_with_additions
from kpconv.model.checkpoint import Checkpoint
from kpconv.model.loading import build_network, load_checkpoint, load_weights
from kpconv.model.settings_file import read_settings, write_settings
from kpconv.products.corrections import apply_edits

WORDS = [
    b"",
    b"0",
    b"-1",
    b"1e999",
    b"999999999999",
    b"nan",
    b'"',
    b"\n",
    b"[",
    b"{",
    b"*a",
    b"null",
]
WORDS += [b"\0", b"list", b"true", b"\xff\xfe", b"#", b" ", b"{a: 1}", b"[[1]]", b"x", b"double"]
ADDITIONS = Additions(
    lambda rows: {"preds": np.ones(rows.stop - rows.start, np.uint8)}, {"a": [1]}, None, None
)


def write_samples(folder):
    extra = record(b"LASF_Spec", 4, describe(b"a", 9, 1) + describe(b"b", 1))
    own = [geo_keys(OWN_PROJECTION), record(b"LASF_Projection", 34736, bytes(16))]
    for suffix in ("las", "laz"):
        old = las_bytes(random_rows(30, 3), 2, 3, own, laz=suffix == "laz")
        evlrs = [record(b"mine", 1, b"notes", extended=True)]
        new = las_bytes(
            random_rows(30, 7, 5), 4, 7, [geo_keys(FEET), extra], evlrs, laz=suffix == "laz"
        )
        (folder / f"old.{suffix}").write_bytes(old)
        (folder / f"new.{suffix}").write_bytes(new)
    cloud = Cloud(np.random.default_rng(0).random((9, 3)).round(2), {"label": np.arange(9)})
    for name in ("a.ply", "a.csv", "a.pts"):
        write_cloud(folder / name, cloud)
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    faces = "element face 1\nproperty list uchar int v\nend_header\n0 0 0\n1 0 0\n3 1 1 0\n"
    (folder / "mesh.ply").write_text(f"ply\nformat ascii 1.0\nelement vertex 2\n{axes}{faces}")
    (folder / "b.txt").write_text(
        'Plot\nid;x;y;z\n;ft;ft;ft\n"#1";1,5;2;3\n#2;4;5;6\n"a\nb";7;8;9\n'
    )
    for encoding in (pypcd4.Encoding.ASCII, pypcd4.Encoding.BINARY_COMPRESSED):
        pypcd4.PointCloud.from_xyz_points(cloud.xyz).save(folder / f"{encoding.name}.pcd", encoding)
    write_cloud(folder / "viewed.ply", Cloud(cloud.xyz, {"preds": np.full(9, 2)}))
    save_edits(folder / "a.json", folder / "viewed.ply")
    config = Config(classes=["a", "b"], architecture="unary", width=4)
    write_settings(folder / "a.yaml", config)
    Checkpoint(config, build_network(config).state_dict()).save(folder / "a.tar")


def damage(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, kind = rng.integers(len(content) + 1), rng.integers(7)
        words = list(re.finditer(rb"[\w.]+", bytes(content[:2500])))
        if kind <= 1 and words:
            content[slice(*words[rng.integers(len(words))].span())] = WORDS[
                rng.integers(len(WORDS))
            ]
        elif kind == 2:
            del content[at : at + rng.choice([1, 8, 10**6])]
        else:
            size = rng.choice([1, 1, 2, 4, 8])
            content[at : at + size] = [rng.bytes(size), bytes(size), b"\xff" * size][
                rng.integers(3)
            ]
    return content


def write_damaged(sample, path, rng):
    if sample.suffix != ".tar" or rng.random() < 0.2:
        path.write_bytes(damage(sample.read_bytes(), rng))
        return
    # Inside the zip, or its checksums would catch everything.
    with zipfile.ZipFile(sample) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, damage(old.read(name), rng) if ".pkl" in name else old.read(name))


def use(path):
    if path.suffix == ".yaml":
        Config(**read_settings(path))
    elif path.suffix == ".json":
        apply_edits(path, path.with_name("viewed.ply"), path.with_name("edited.ply"), Config())
    elif path.suffix == ".tar":
        load_weights(build_network((checkpoint := load_checkpoint(path)).config), checkpoint)
    else:
        read_cloud(path)
        write_with_additions(
            path, [], writable_name(path.with_stem("out")), ADDITIONS, write_atomically
        )


def main(seconds, seed=0):
    logging.disable(logging.WARNING)
    warnings.simplefilter("error", RuntimeWarning)  # A user would see it.
    faults, outcomes, end = {}, {"read": 0, "refused": 0}, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as name:
        write_samples(Path(name))
        samples = sorted(Path(name).iterdir())
        for sample in samples:
            use(sample)
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (2 << 30),) * 2)
        while time.monotonic() < end or sum(outcomes.values()) < 20 * len(samples):
            sample, seed = samples[seed % len(samples)], seed + 1
            write_damaged(sample, path := sample.with_stem("bad"), np.random.default_rng(seed))
            faulthandler.dump_traceback_later(30, exit=True)
            try:
                use(path)
                outcomes["read"] += 1
            except KPConvError:
                outcomes["refused"] += 1
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                faults.setdefault(
                    place[:2], f"{sample.name}, seed {seed - 1}:\n{traceback.format_exc(-3)}"
                )
    print(outcomes, *faults.values(), sep="\n")
    return bool(faults) or min(outcomes.values()) == 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
