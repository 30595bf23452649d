"""From the codes in a file to the places of classes in the settings, and back."""

from collections import Counter

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud, match_field
from kpconv.config import Config
from kpconv.errors import DataError
from kpconv.io.columns import unnamed_hint

LAS_CLASS_NAMES = {
    0: "never_classified",
    1: "unclassified",
    2: "ground",
    3: "low_vegetation",
    4: "medium_vegetation",
    5: "high_vegetation",
    6: "building",
    9: "water",
    10: "rail",
    11: "road_surface",
    12: "overlap",
    13: "wire_guard",
    14: "wire_conductor",
    15: "transmission_tower",
    16: "wire_connector",
    17: "bridge_deck",
    19: "overhead_structure",
    20: "ignored_ground",
    21: "snow",
    22: "temporal_exclusion",
}
_LAS_NOISE = (7, 18)


def find_label_field(cloud: Cloud, config: Config) -> str | None:
    default = "classification" if cloud.las_codes else "label"
    return match_field(config.label_field or default, cloud.fields)


def read_codes(cloud: Cloud, config: Config) -> np.ndarray:
    name = find_label_field(cloud, config)
    if name is None:
        wanted = f"field {config.label_field!r}" if config.label_field else "label field"
        raise DataError(
            f"{cloud.name} has no {wanted}. Its fields are: {', '.join(cloud.fields) or 'none'}. "
            f"{unnamed_hint(cloud)}Name the one that holds the labels with --label-field; "
            "or, if each folder is a class of shapes, add --recipe classification."
        )
    codes = cloud.fields[name]
    if codes.ndim != 1 or codes.dtype.kind not in "biuf":
        raise DataError(f"{cloud.name}: the label field {name!r} must hold one number a point.")
    if codes.dtype.kind == "f":
        whole = (np.abs(codes) < 2**31) & (codes == np.round(codes))
        if not whole.all():
            raise DataError(
                f"{cloud.name}: the label field {name!r} must hold whole numbers, but "
                f"{np.count_nonzero(~whole):,} are not, such as {codes[~whole][0]}."
            )
    return codes.astype(np.int64)


def count_codes(cloud: Cloud, config: Config) -> Counter[int]:
    codes, counts = np.unique(read_codes(cloud, config), return_counts=True)
    return Counter(dict(zip(codes.tolist(), counts.tolist(), strict=True)))


def usable_points(cloud: Cloud, config: Config) -> np.ndarray:
    """False for withheld points, and for noise unless a class lists its code."""
    withheld = cloud.find("withheld")
    usable = np.ones(len(cloud), bool) if withheld is None else withheld == 0
    if cloud.las_codes and "classification" in cloud.fields:
        is_label = find_label_field(cloud, config) == "classification"
        listed = {code for codes in config.classes.values() for code in codes if is_label}
        for code in set(_LAS_NOISE) - listed:
            usable &= cloud.fields["classification"] != code
    return usable


def classes_of(codes: np.ndarray, config: Config) -> np.ndarray:
    """The class of each code, or IGNORED: int16."""
    pairs = sorted((code, i) for i, group in enumerate(config.classes.values()) for code in group)
    known, classes = np.array(pairs).T
    places = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return np.where(known[places] == codes, classes[places], IGNORED).astype(np.int16)


def class_codes(config: Config) -> np.ndarray:
    """The code that predictions carry for each class."""
    codes = np.array([group[0] for group in config.classes.values()])
    return codes.astype(np.uint8 if codes.min() >= 0 and codes.max() <= 255 else np.int32)
