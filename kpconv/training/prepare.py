"""From settings that name the data to complete settings and loaders."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kpconv.cloud import Cloud
from kpconv.config import Config
from kpconv.data.cache import CloudSet, report_unlisted
from kpconv.data.labels import allowed_classes, class_of_the_rest, label_names
from kpconv.data.loader import Loader
from kpconv.data.packed import open_clouds
from kpconv.data.proposal import calibrate
from kpconv.data.transforms import Transform
from kpconv.datasets.dataset import Dataset
from kpconv.datasets.registry import dataset_for, dataset_of_clouds
from kpconv.datasets.user import refuse_shared_files
from kpconv.errors import DataError, SettingsError
from kpconv.progress import count_clouds
from kpconv.tasks import task_for
from kpconv.training.instances import with_instance_facts
from kpconv.training.own_code import name_of
from kpconv.training.rehearsal import crops_to_remember

_log = logging.getLogger(__name__)

_FEWEST_CELLS = 32
_MOST_LEFT_OVER = 0.1  # the share of code 1 that cars and clutter explain, in a bare tile
_PROPOSED = [  # as they are printed, a line each
    ("cell_size", "crop_shape", "crop_radius", "features"),
    ("network", "batch_points", "neighbor_limits"),
    ("augment_rotation", "augment_scale", "augment_noise"),
    ("augment_density", "augment_lines", "augment_mix"),
]


def prepare(
    config: Config,
    train: Sequence[Cloud] | None = None,
    val: Sequence[Cloud] | None = None,
    *,
    transform: Transform | None = None,
    val_transform: Transform | None = None,
) -> tuple[Config, Loader, Loader]:
    """Read the training data, and propose from it the settings that were not given.

    Args:
        config: It names the data, in `train_data` or `dataset`, unless `train` is given.
        train: Anything with a length that gives a `Cloud` for each index. They are read one at a
            time, and their cells are cached on disk by their content.
        val: The same, to validate on. By default, `val_data`, or a part of the training data.
        transform: Called as `transform(crop, rng)` with each training crop as a `Cloud`, before
            kpconv's augmentation and the pyramid. It returns a `Cloud`, or a list of views. It
            runs on several threads, and must take all its randomness from `rng`.
        val_transform: The same for validation crops, in a run that is judged by its loss.

    Returns:
        The complete settings, the training loader and the validation loader. Iterating over a
        loader gives an epoch of `Batch`es. Each is also a data set for torch's `DataLoader`, with
        `batch_size=None`.

    Raises:
        DataError: A file cannot be read, has too few labels, or is in both splits.
        SettingsError: No data is named, or there are fewer than two classes and no `batch_fields`.
    """
    if not (config.train_data or config.dataset) and train is None:
        raise SettingsError("There is no training data. Name its files or folders in train_data.")
    if config.edits and config.instances:
        raise SettingsError("edits hold classes, and no instances. Leave out one of the two.")
    for name, given in (("transform", transform), ("val_transform", val_transform)):
        if given is not None and not callable(given):
            raise SettingsError(f"{name} must be a function of (crop, rng), not {given!r}.")
    dataset = _dataset(config, train, val)
    config = dataset.propose(config.replace(own_transform=name_of(transform)))
    sources = dataset.sources(config, "train"), dataset.sources(config, "val")
    if config.val_data or config.has_val_folders:
        refuse_shared_files(*([file for s in split for file in s.files] for split in sources))
    training, validation = (open_clouds(split, config) for split in sources)
    is_enough = validation.class_points.any() and training.class_cells.sum() >= _FEWEST_CELLS
    if config.holdout_shape == "squares" and config.holdout and not (config.val_data or is_enough):
        _log.warning("The labels are too few to hold any out.")
        config = config.replace(holdout=0)
        return prepare(config, train, val, transform=transform, val_transform=val_transform)
    _check_labels(training, validation, config)
    if config.instances:
        config = with_instance_facts(config, training)
    counts = zip(config.classes, validation.class_points, strict=False)
    config = calibrate(training, config.replace(val_classes=[name for name, n in counts if n]))
    _log.info(_describe(config, training, validation, dataset.describe(config, "val")))

    config = with_absolute_paths(config)
    return (
        config,
        _loader(config, train, val, True, transform, training),
        _loader(config, train, val, False, val_transform, validation),
    )


def with_absolute_paths(config: Config) -> Config:
    """So that the run can be resumed and tested from any folder."""
    return config.replace(
        train_data=[Path(path).absolute() for path in config.train_data],
        val_data=[Path(path).absolute() for path in config.val_data],
        edits=[Path(path).absolute() for path in config.edits],
    )


def _dataset(config: Config, train: Sequence[Cloud] | None, val: Sequence[Cloud] | None) -> Dataset:
    are_files = train is None and val is None
    return dataset_for(config) if are_files else dataset_of_clouds(config, train, val)


def _loader(
    config: Config,
    train: Sequence[Cloud] | None,
    val: Sequence[Cloud] | None,
    is_training: bool,
    transform: Transform | None,
    clouds: CloudSet | None = None,
) -> Loader:
    """From complete settings. Unpickling a loader calls this again, without the `clouds`."""
    if clouds is None:
        sources = _dataset(config, train, val).sources(config, "train" if is_training else "val")
        clouds = open_clouds(sources, config)
    settings = config if is_training else task_for(config).validation_config()
    more_crops = crops_to_remember(config, clouds) if is_training else None
    loader = Loader(clouds.sources, settings, is_training, clouds, more_crops, transform)
    loader.remake = functools.partial(_loader, config, train, val, is_training, transform)
    return loader


def _check_labels(training: CloudSet, validation: CloudSet, config: Config) -> None:
    report_unlisted(training.unlisted, "training data")
    report_unlisted(validation.unlisted, "validation data")
    if len(config.classes) < 2 and not config.batch_fields:
        raise SettingsError("Training needs at least two classes.")
    if (cells := training.class_cells.sum()) < _FEWEST_CELLS:
        raise DataError(
            f"The training data is too small: {training.class_points.sum()} points have a listed "
            f"class, in {cells} cells of {config.cell_size:g} m, and {_FEWEST_CELLS} cells are "
            "the least. Check the data, --class and cell_size."
        )
    if not validation.class_points.any():
        raise DataError("No validation point has a listed class. Check --val and --class.")
    _refuse_ground_only(training, config)
    counts = zip(config.classes, training.class_points @ allowed_classes(config), strict=True)
    absent = [name for name, count in counts if count == 0]
    if not absent or config.remember:
        return
    if len(config.classes) - len(absent) < 2 and not config.batch_fields:
        raise DataError(
            f"Only one class has training points, and none is of: {', '.join(absent)}. The model "
            "would give every point that one. Check the codes of --class with kpconv inspect."
        )
    _log.warning("No training point is of the class: %s.", ", ".join(absent))


def _refuse_ground_only(clouds: CloudSet, config: Config) -> None:
    """Such a file would teach that trees and roofs are of the class of code 1."""
    for source, counts in zip(clouds.sources, clouds.counts, strict=False):  # Shapes have none.
        rest = class_of_the_rest(counts.las_codes, config)
        points = sum(counts.class_points) + sum(count for _, count in counts.unlisted)
        if rest is not None and counts.class_points[rest] > _MOST_LEFT_OVER * points:
            raise DataError(
                f"{source.name} has no vegetation or building classified, so its code 1 would "
                f"teach that they are {list(config.classes)[rest]!r}. List 1 in each class that it "
                "may be, as in --class ground=2 --class vegetation=5,1 --class building=6,1, or "
                "leave the file out. If its labels are whole, add --label-field classification."
            )


def _describe(config: Config, training: CloudSet, validation: CloudSet, held_out: str) -> str:
    if config.task == "classification":
        counts = np.count_nonzero(training.class_cells, axis=0)
        sizes = f"{len(training):,} shapes", f"{len(validation):,} held-out shapes"
    else:
        counts = training.class_points
        clouds = count_clouds(len(training))
        held_points = validation.class_points.sum()
        sizes = f"{counts.sum():,} points in {clouds}", f"{held_points:,} held-out points"
    shares = zip(label_names(config), counts / counts.sum(), strict=True)
    lines = [
        f"Training on {sizes[0]}: "
        + ", ".join(f"{name or 'no class'} {share:.1%}" for name, share in shares),
        f"Validating on {sizes[1]}: {held_out}",
        "Settings (change one with --set NAME=VALUE):",
        *(f"  {_as_typed(config, names)}" for names in _PROPOSED),
    ]
    return "\n".join(lines)


def _as_typed(config: Config, names: Sequence[str]) -> str:
    def typed(value: object) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(typed, value))
        return f"{value:g}" if isinstance(value, float) else str(value)

    return " ".join(f"{name}={typed(getattr(config, name))}" for name in names)
