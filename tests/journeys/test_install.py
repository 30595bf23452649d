"""The package as users get it: built, and installed away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
import torch
from helpers import ROOT, TINY_OPTIONS, python

from kpconv import read_cloud
from kpconv.model.loading import load_checkpoint

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip can install from: a repository of the working tree, its sdist and its wheel."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=repository)
    python("-m", "build", "--outdir", folder, repository)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


# The wheel is compiled from the sdist of the repository, which shows that all three have the C++.
@pytest.mark.parametrize(
    ("source", "has_compiler"), [("wheel", True), ("sdist", False), ("git", False)]
)
def test_an_installed_package_trains_and_predicts(sources, survey, tmp_path, source, has_compiler):
    venv.create(tmp_path / "env")
    binaries = tmp_path / "env/bin"
    env = os.environ | ({} if has_compiler else {"CC": "no-compiler", "CXX": "no-compiler"})
    pip = [sys.executable, "-m", "pip", "--python", binaries / "python"]
    run(*pip, "install", "--no-deps", "--no-cache-dir", sources[source], env=env)
    # The dependencies are borrowed. A path in a .pth file does not bring the editable install.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    home = run(binaries / "python", "-c", "import kpconv; print(kpconv.__file__)", cwd=tmp_path)
    assert home.stdout.startswith(str(packages))

    kpconv = binaries / "kpconv"
    said = run(
        kpconv,
        "train",
        survey / "train",
        "--epochs",
        1,
        "--out",
        "run",
        *TINY_OPTIONS,
        cwd=tmp_path,
    )
    run(kpconv, "predict", "run", survey / "val/c.laz", "--out", "c.laz", cwd=tmp_path)

    assert said.stderr.count("C++ extension is not available") == (not has_compiler)
    assert set(read_cloud(tmp_path / "c.laz").fields["preds"]) <= {1, 2, 5, 6}


def test_the_extension_is_clean_under_the_sanitizers(sources, tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    built = os.environ | {"CXXFLAGS": flags, "CFLAGS": flags, "LDFLAGS": flags}
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        tmp_path / "site",
        sources["sdist"],
        env=built,
        timeout=900,
    )
    (extension,) = tmp_path.glob("site/kpconv/geometry/native*")
    assert b"__asan_report" in extension.read_bytes()

    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    checked = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    code = (
        "import sys, pytest, kpconv.geometry.native as native; print(native.__file__); "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = ["geometry/test_geometry.py", "geometry/test_blocks.py", "nn/test_plan.py"]
    chosen = "native or threads or test_blocks or test_plan"
    tests = [*(ROOT / "tests" / file for file in files), "-k", chosen, "-p", "no:cacheprovider"]
    said = python("-c", code, *tests, env=checked, cwd=tmp_path / "site", timeout=900)
    assert str(extension) in said.stdout


def test_the_lowest_versions_that_the_package_allows_work(sources, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = [*project["dependencies"], *project["optional-dependencies"]["export"]]
    venv.create(tmp_path / "env")
    interpreter = tmp_path / "env/bin/python"
    lowest = [requirement.replace(">=", "==") for requirement in allowed]
    lowest[0] = f"torch=={torch.__version__.partition('+')[0]}"  # An older build takes gigabytes.
    install = [sys.executable, "-m", "pip", "--python", interpreter, "install", "--no-compile"]
    run(*install, sources["wheel"], *lowest, "pytest", "hypothesis", "playwright")

    threads = "import scipy.linalg, threadpoolctl; print(threadpoolctl.threadpool_info())"
    assert "openblas" in run(interpreter, "-c", threads).stdout
    tests = [
        "cli/test_cli.py",
        "products/test_delivery.py",
        "io/test_las_meaning.py",
        "io/test_formats.py",
    ]
    tests = [ROOT / "tests" / name for name in tests]
    options = ["-m", "not slow", "-p", "no:cacheprovider", "--basetemp", tmp_path / "temp"]
    done = subprocess.run(
        [interpreter, "-m", "pytest", *options, *tests],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    short = ["--demo", "--epochs", 1, "--set", "steps_per_epoch=1"]
    run(interpreter, ROOT / "train_scripts/train_S3DIS.py", "run", *short, cwd=tmp_path)
    run(interpreter, ROOT / "test_scripts/test_models.py", "run", "--votes", 1, cwd=tmp_path)
    out = tmp_path / "aerial.onnx"
    run(interpreter, "-m", "kpconv", "export", "aerial", "--out", out, cwd=tmp_path)
    assert load_checkpoint(out).config.classes == load_checkpoint("aerial").config.classes
    shutil.rmtree(tmp_path / "env")  # It takes gigabytes.
