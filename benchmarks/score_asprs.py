"""Scores the built-in model beside PDAL's SMRF, on land that it never saw. See docs/built-in.md."""

import argparse
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import aerial_data

from kpconv import Cloud, Config, Predictor, read_cloud, write_cloud
from kpconv.data.labels import allowed_classes, class_codes, classes_of
from kpconv.model.loading import load_checkpoint
from kpconv.model.settings_file import read_settings
from kpconv.scoring.scenes import TerrainComparison
from kpconv.tasks.task import Tally

CLASSES = Config(classes=read_settings(Path(__file__).with_name("asprs.yaml"))["classes"])
_GROUND, _NOISE, _NOT_SCORED = (2, 9), (7, 18), (0, 3, 7)
_RARE = ("water", "wire", "bridge")


def unlabelled(cloud: Cloud) -> Cloud:
    return replace(cloud, fields={n: v for n, v in cloud.fields.items() if n != "classification"})


def smrf_ground(cloud: Cloud) -> np.ndarray | None:
    """With its defaults; None without PDAL."""
    if shutil.which("pdal") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        write_cloud(f"{folder}/in.las", unlabelled(cloud))
        command = ["pdal", "translate", f"{folder}/in.las", f"{folder}/out.las", "smrf"]
        subprocess.run(command, check=True, capture_output=True)
        return read_cloud(f"{folder}/out.las").fields["classification"] == 2


def ground_scores(cloud: Cloud, found: np.ndarray | None) -> list[float]:
    """The error in per cent, Cohen's kappa times 100, and the terrain's RMSE in metres."""
    if found is None:
        return [np.nan] * 3
    truth, xy = cloud.fields["classification"], cloud.xyz[:, :2]
    terrains = TerrainComparison(len(xy) / (25 * len(np.unique(xy // 5 @ [1, 1j]))))
    terrains.add(cloud.xyz, np.isin(truth, _GROUND), found)
    scored = ~np.isin(truth, _NOT_SCORED)
    real, found = np.isin(truth[scored], _GROUND), found[scored]
    by_chance = real.mean() * (1 - found.mean()) + found.mean() * (1 - real.mean())
    error = (real != found).mean()
    return [100 * error, 100 * (1 - error / by_chance), terrains.rmse()]


def _ious(tally: Tally) -> str:
    return ", ".join(f"{n} {v:.3f}" for n, v in tally.scores().iou.items() if v is not None)


def score_folder(predictor: Predictor, folder: Path, with_smrf: bool) -> None:
    print(f"\n| {folder.name} | Ground error, % | Kappa | Terrain RMSE | SMRF's three | | | IoU |")
    pooled, rows, allowed = Tally(CLASSES), [], allowed_classes(CLASSES)
    bins, invented = np.zeros((3, 10)), np.zeros((2, len(_RARE)))
    for path in sorted(folder.glob("*.laz")):
        cloud, tally = read_cloud(path), Tally(CLASSES)
        truth, result = cloud.fields["classification"], predictor.predict(unlabelled(cloud))
        labels, found = classes_of(truth, CLASSES), classes_of(result.labels, CLASSES)
        tally.add(labels, found)
        pooled.confusion += tally.confusion
        rows.append(
            ground_scores(cloud, np.isin(result.labels, _GROUND))
            + ground_scores(cloud, smrf_ground(cloud) if with_smrf else None)
        )
        print(f"| {path.stem} | {' | '.join(f'{v:.2f}' for v in rows[-1])} | {_ious(tally)} |")

        whole = (labels >= 0) & (labels < len(CLASSES.classes))
        confidence, right = result.confidence[whole], allowed[labels[whole], found[whole]]
        places = np.minimum(confidence * 10, 9).astype(int)
        bins += [np.bincount(places, weights, 10) for weights in (None, confidence, right)]
        for column, name in enumerate(_RARE):
            if (code := CLASSES.classes[name][0]) not in truth:
                invented[:, column] += (result.labels == code).sum(), len(cloud)
    means = " | ".join(f"{value:.3f}" for value in np.mean(rows, axis=0))
    print(f"| Mean, or pooled | {means} | {_ious(pooled)} |")
    shares = zip(_RARE, invented[0] / invented[1], strict=True)
    print("In files with none:", ", ".join(f"{name} {share:.3%}" for name, share in shares))
    print("Confidence, accuracy and share of the points, by bin:")
    for count, confidence, right in bins.T[bins[0] > 0]:
        print(f"  {confidence / count:.2f} {right / count:.2f} {count / bins[0].sum():.2%}")


def score_aerial(predictor: Predictor, folder: Path) -> None:
    """In the four classes of `aerial`, merged as it merges them."""
    tally = Tally(config := load_checkpoint("aerial").config)
    merging = np.eye(len(config.classes)).repeat(config.head_rows, axis=0)
    merging = merging[classes_of(class_codes(predictor.config), CLASSES)]
    for cloud in map(read_cloud, sorted(folder.glob("*.laz"))):
        merged = predictor.predict(unlabelled(cloud)).probabilities @ merging
        tally.add(classes_of(cloud.fields["classification"], config), merged.argmax(axis=1))
    print(f"aerial/val: mIoU {tally.scores().miou:.3f} ({_ious(tally)})")


def score_noise(predictor: Predictor, folder: Path) -> None:
    clean = predictor.predict(unlabelled(read_cloud(folder / "clean.laz"))).labels
    for path in sorted(folder.glob("*noise*.laz")):
        real, added = np.split(predictor.predict(unlabelled(read_cloud(path))).labels, [len(clean)])
        kept, found = (real == clean).mean(), np.isin(added, _NOISE).mean()
        print(f"{path.stem}: {kept:.1%} keep their labels; {found:.1%} of the noise is found")


def plain_scenes() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Made here and not by the simulator, which the model knows."""
    rng = np.random.default_rng(0)
    for density in (1, 8):
        for side in (70, 200):
            xy = rng.uniform(-side / 2 - 40, side / 2 + 40, ((side + 80) ** 2 * density, 2))
            roof = (np.abs(xy) < side / 2).all(axis=1)
            z = 8 * roof + rng.normal(0, 0.02, len(xy))
            yield f"a {side} m roof, {density}/m2", np.c_[xy, z], np.where(roof, 6, 2)
        xy = rng.uniform(0, 120, (120**2 * density, 2))
        rises = [(xy[:, 0] - foot) * np.tan(np.radians(75)) for foot in (30, 55, 80)]
        z = np.clip(rises, 0, 8).sum(axis=0) + rng.normal(0, 0.02, len(xy))
        yield f"three benches, {density}/m2", np.c_[xy, z], np.full(len(xy), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="asprs")
    parser.add_argument("--on", nargs="*", default=["val"], choices=["val", "test", "isprs"])
    parser.add_argument("--no-smrf", action="store_true")
    arguments = parser.parse_args()
    data, predictor = aerial_data().parent, Predictor(arguments.model)
    score_aerial(predictor, data / "aerial/val")
    score_noise(predictor, data / "awkward")
    for name, xyz, truth in plain_scenes():
        right = predictor.predict(Cloud(xyz)).labels == truth
        print(f"{name}: {right.mean():.1%} right; {right[truth == truth.max()].mean():.1%} of it")
    for name in arguments.on:
        score_folder(predictor, data / "surveys" / name, not arguments.no_smrf)


if __name__ == "__main__":
    main()
