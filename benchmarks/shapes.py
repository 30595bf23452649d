"""Many small clouds: the time to the first step, the cache's size, and the time to test.

    python benchmarks/shapes.py DIR

DIR has PLY files in <class>/{train,test}/. The network is untrained, so no score is shown.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import plyfile

import kpconv
from kpconv.model.loading import build_network
from kpconv.runtime import claim_process


def timed(work):
    """The result, its CPU seconds with those of any workers, and its seconds on the clock."""
    cpu, wall = sum(os.times()[:4]), time.monotonic()
    result = work()
    return result, sum(os.times()[:4]) - cpu, time.monotonic() - wall


def compare(name, work, files):
    def read():
        for file in files:
            np.array(plyfile.PlyData.read(file)["vertex"].data)

    _, reading, _ = timed(read)
    result, cpu, wall = timed(work)
    print(
        f"{name}, {len(files):,} files: {cpu:.2f} CPU s ({wall:.2f} s on the clock); "
        f"plyfile {reading:.2f} CPU s; ratio {cpu / reading:.1f}"
    )
    return result


def main(root):
    claim_process()
    files, prepare = sorted(root.glob("*/*/*.ply")), kpconv.prepare

    def first_batch():
        config, training, validation = prepare(
            kpconv.Config(task="classification", train_data=root)
        )
        training.sample()
        return config, validation

    with tempfile.TemporaryDirectory() as cache:
        os.environ["KPCONV_CACHE"] = cache
        config, validation = compare("To the first batch", first_batch, files)
        cached, data = (sum(f.stat().st_size for f in fs) for fs in (Path(cache).iterdir(), files))
        print(f"The cache: {cached / 1e6:.0f} MB; {cached / data:.2f} of the data")
        tester = kpconv.ModelTester(build_network(config), config)
        tested = [source.files[0] for source in validation.sources]
        compare("Testing", lambda: tester.test(validation), tested)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
