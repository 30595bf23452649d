"""Scores the built-in model beside PDAL's filters, on land that it never saw.

See docs/built-in.md.
"""

import argparse
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import aerial_data

from kpconv import Cloud, Config, Predictor, read_cloud, write_cloud
from kpconv.data.labels import allowed_classes, class_codes, classes_of
from kpconv.model.loading import load_checkpoint
from kpconv.model.settings_file import read_settings
from kpconv.products.layout import propose_resolution
from kpconv.products.pixels import Pixels
from kpconv.products.surfaces import Terrain
from kpconv.tasks.task import Tally

_SETTINGS = Path(__file__).parents[1] / "train_scripts/asprs.yaml"
CLASSES = Config(classes=read_settings(_SETTINGS)["classes"])
_GROUND, _NOISE, _NOT_SCORED = (2, 9), (7, 18), (0, 3, 7, 18)
_RARE = ("water", "bridge", "wire", "low_noise", "high_noise")
_FEWEST_POINTS = 500  # of a rare class, for a file's IoU to count
_FILTERS = ("smrf", "csf")
_FAULTS = ("clean", "cloud", "photon_noise", "strips_apart", "ridge")
_LIFTS = (0, 0.8, 1.6, 2.4, 3.2, 4)  # metres, through the height of a context cell
_LEVEL_THINGS = {
    "cr_sea_cliffs_west": "water",
    "ca_power_corridor_pond": "water",
    "de_river_bridges": "bridge",
}


def unlabelled(cloud: Cloud) -> Cloud:
    return replace(cloud, fields={n: v for n, v in cloud.fields.items() if n != "classification"})


def filtered_ground(cloud: Cloud, name: str) -> np.ndarray:
    """What that filter of PDAL's finds, with its defaults."""
    with tempfile.TemporaryDirectory() as folder:
        write_cloud(f"{folder}/in.las", unlabelled(cloud))
        command = ["pdal", "translate", f"{folder}/in.las", f"{folder}/out.las", name]
        subprocess.run(command, check=True, capture_output=True)
        return read_cloud(f"{folder}/out.las").fields["classification"] == 2


def terrain_errors(xyz: np.ndarray, real: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each pixel, how far the terrain of the ground found lies above that of the real one."""
    side = propose_resolution(len(xyz) / (25 * len(np.unique(xyz[:, :2] // 5 @ [1, 1j]))))
    terrains = []
    for is_ground in (real, found):
        pixels = Pixels(side, side)
        pixels.add(xyz, np.where(is_ground, 2, 1).astype(np.uint8))
        terrains.append(Terrain(pixels))
        terrains[-1].prepare()
    true, ours = terrains
    errors = np.array([ours.block(k)[1:-1, 1:-1] - true.surfaces(k).dtm for k in pixels.blocks])
    return errors[np.isfinite(errors)]


def ground_scores(cloud: Cloud, found: np.ndarray) -> list[float]:
    """The error in per cent, Cohen's kappa times 100, the terrain's RMSE in metres, and the
    percentage of its pixels that are over 1 m too high.
    """
    truth = cloud.fields["classification"]
    errors = terrain_errors(cloud.xyz, np.isin(truth, _GROUND), found)
    scored = ~np.isin(truth, _NOT_SCORED)
    real, found = np.isin(truth[scored], _GROUND), found[scored]
    by_chance = real.mean() * (1 - found.mean()) + found.mean() * (1 - real.mean())
    error = (real != found).mean()
    rmse = np.sqrt(np.mean(errors**2))
    return [100 * error, 100 * (1 - error / by_chance), rmse, 100 * (errors > 1).mean()]


def _ious(tally: Tally) -> str:
    return ", ".join(f"{n} {v:.3f}" for n, v in tally.scores().iou.items() if v is not None)


def print_rare_classes(tallies: Sequence[Tally], counts: np.ndarray) -> None:
    """`counts` has a row for each file: the points given each class, labelled or not."""
    allowed = allowed_classes(CLASSES)
    confusions = np.array([tally.confusion for tally in tallies])
    for name in _RARE:
        number = list(CLASSES.classes).index(name)
        real = confusions[:, number].sum(axis=1)
        facts = []
        if many := [tallies[n] for n in np.flatnonzero(real > _FEWEST_POINTS)]:
            mean = np.mean([tally.scores().iou[name] or 0 for tally in many])
            facts.append(f"mean IoU {mean:.3f} in {len(many)} files")
        given = confusions[real > 0, :, number].sum(axis=0)
        if judged := given[number] + given[~allowed[:, number]].sum():
            facts.append(f"precision {given[number] / judged:.3f} where it is labelled")
        if (real == 0).any():
            share = counts[real == 0, number].sum() / counts[real == 0].sum()
            facts.append(f"{share:.3%} of the points in files with none")
        print(f"{name}: {'; '.join(facts)}")


def score_folder(predictor: Predictor, folder: Path, filters: Sequence[str]) -> None:
    others = "".join(f" {name.upper()}'s four | | | |" for name in filters)
    print(f"\n| {folder.name} | Ground error, % | Kappa | RMSE | Too high, % |{others} IoU |")
    pooled, allowed, bins = Tally(CLASSES), allowed_classes(CLASSES), np.zeros((3, 10))
    rows, tallies, counts = [], [], []
    for path in sorted(folder.glob("*.laz")):
        cloud, tally = read_cloud(path), Tally(CLASSES)
        truth, result = cloud.fields["classification"], predictor.predict(unlabelled(cloud))
        labels, found = classes_of(truth, CLASSES), classes_of(result.labels, CLASSES)
        tally.add(labels, found)
        pooled.confusion += tally.confusion
        tallies.append(tally)
        counts.append(np.bincount(found, minlength=len(CLASSES.classes)))
        grounds = [np.isin(result.labels, _GROUND), *(filtered_ground(cloud, f) for f in filters)]
        rows.append([score for ground in grounds for score in ground_scores(cloud, ground)])
        print(f"| {path.stem} | {' | '.join(f'{v:.2f}' for v in rows[-1])} | {_ious(tally)} |")

        whole = (labels >= 0) & (labels < len(CLASSES.classes))
        confidence, right = result.confidence[whole], allowed[labels[whole], found[whole]]
        places = np.minimum(confidence * 10, 9).astype(int)
        bins += [np.bincount(places, weights, 10) for weights in (None, confidence, right)]
    means = " | ".join(f"{value:.3f}" for value in np.mean(rows, axis=0))
    print(f"| Mean, or pooled | {means} | {_ious(pooled)} |")
    print_rare_classes(tallies, np.array(counts))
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


def score_faults(predictor: Predictor, folder: Path) -> None:
    """One tile, with a fault of the scan or a landform added. Its `user_data` holds the truth."""
    for name in _FAULTS:
        cloud, tally = read_cloud(folder / name / "a.laz"), Tally(CLASSES)
        truth, found = cloud.fields["user_data"], predictor.predict(unlabelled(cloud)).labels
        tally.add(classes_of(truth, CLASSES), classes_of(found, CLASSES))
        wrong = (np.isin(truth, _GROUND) != np.isin(found, _GROUND))[~np.isin(truth, _NOT_SCORED)]
        print(f"{name}: ground error {wrong.mean():.1%}; {_ious(tally)}")


def score_heights(predictor: Predictor, folder: Path) -> None:
    """Water and decks are level, so their scores change with where they fall among the cells."""
    for tile, name in _LEVEL_THINGS.items():
        cloud, ious = read_cloud(folder / f"{tile}.laz"), []
        truth = classes_of(cloud.fields["classification"], CLASSES)
        for lift in _LIFTS:
            lifted = replace(unlabelled(cloud), xyz=cloud.xyz + np.array([0, 0, lift]))
            tally = Tally(CLASSES)
            tally.add(truth, classes_of(predictor.predict(lifted).labels, CLASSES))
            ious.append(tally.scores().iou[name] or 0)
        spread = f"{min(ious):.2f} to {max(ious):.2f}, mean {np.mean(ious):.2f}"
        print(f"{tile}, raised by 0 to {_LIFTS[-1]} m: {name} {spread}")


def plain_scenes() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Made here and not by the simulator, which the model knows."""
    rng = np.random.default_rng(0)
    for density in (1, 8):
        for side in (70, 200, 280):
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
    parser.add_argument("--no-filters", action="store_true", help="do not run PDAL")
    arguments = parser.parse_args()
    data, predictor = aerial_data().parent, Predictor(arguments.model)
    score_aerial(predictor, data / "aerial/val")
    score_noise(predictor, data / "awkward")
    score_faults(predictor, data / "awkward/surveys")
    score_heights(predictor, data / "surveys/val")
    for name, xyz, truth in plain_scenes():
        right = predictor.predict(Cloud(xyz)).labels == truth
        print(f"{name}: {right.mean():.1%} right; {right[truth == truth.max()].mean():.1%} of it")
    filters = _FILTERS if shutil.which("pdal") and not arguments.no_filters else ()
    for name in arguments.on:
        score_folder(predictor, data / "surveys" / name, filters)


if __name__ == "__main__":
    main()
