import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import CLASS_OPTIONS, SMALL, as_options, run_any
from hypothesis import HealthCheck, settings

from kpconv import write_cloud
from kpconv.cli import main
from kpconv.datasets.simulator import simulate_survey
from kpconv.progress import warn_once

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """A process that a test starts finds the same helpers."""
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, config.getini("pythonpath")))


def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.real_data)


@pytest.fixture(scope="session")
def real_data():
    if "KPCONV_TEST_DATA" not in os.environ:
        pytest.skip("KPCONV_TEST_DATA does not name the folder of real data and reference values")
    return Path(os.environ["KPCONV_TEST_DATA"]).absolute()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KPCONV_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_warnings():
    warn_once.cache_clear()


@pytest.fixture(scope="session")
def tool():
    """Runs PDAL or GDAL, which .ci/run installs."""

    def run(program, *arguments):
        if shutil.which(program) is None and "KPCONV_TEST_PROGRAMS" not in os.environ:
            pytest.skip(f"{program} is not installed")
        command = [program, *map(str, arguments)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    return run


@pytest.fixture(scope="session")
def cli():
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0, program=main):
        outcome = run_any(*arguments, program=program)
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def survey(tmp_path_factory):
    """Simulated tiles: train/a.laz, train/b.laz and val/c.laz."""
    folder = tmp_path_factory.mktemp("survey")
    for seed, name in enumerate(["train/a.laz", "train/b.laz", "val/c.laz"]):
        write_cloud(folder / name, simulate_survey(seed, size=50, density=5))
    return folder


@pytest.fixture(scope="session")
def trained(cli, survey, tmp_path_factory):
    """A run folder with the default network, narrow, which has learnt the survey."""
    run = tmp_path_factory.mktemp("runs") / "trained"
    length = ["--epochs", 3, "--set", "steps_per_epoch=60", "--set", "checkpoint_every=3"]
    data = [survey / "train", "--val", survey / "val", *CLASS_OPTIONS]
    cli("train", *data, "--out", run, *as_options(SMALL), *length)
    return run


@pytest.fixture
def tile():
    return simulate_survey(7, size=30, density=5)
