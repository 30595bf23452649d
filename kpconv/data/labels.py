"""From the codes in a file to the places of classes in the settings, and back."""

from collections import Counter
from collections.abc import Callable, Collection

import numpy as np

from kpconv.batch import IGNORED
from kpconv.cloud import Cloud, match_field
from kpconv.errors import DataError
from kpconv.io.columns import unnamed_hint
from kpconv.settings import ClassScheme

LAS_OVERLAP = 12  # It says where a point lies, and not what it is.
LAS_NO_LABEL = (0, LAS_OVERLAP)  # Neither is a class, unless the user lists it in one.
_LAS_KEY_POINT = 8  # In point formats 0 to 5: ground that was chosen to model the terrain.
LAS_CLASS_NAMES = {
    1: "unclassified",
    2: "ground",
    3: "low_vegetation",
    4: "medium_vegetation",
    5: "high_vegetation",
    6: "building",
    9: "water",
    10: "rail",
    11: "road_surface",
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
LAS_UNCLASSIFIED, LAS_GROUND, LAS_BUILDING, LAS_WATER = 1, 2, 6, 9
LAS_VEGETATION, LAS_NOISE = (3, 4, 5), (7, 18)
LAS_FIRST_FREE_CODE = 23  # the first that the standard gives no meaning


def find_label_field(cloud: Cloud, scheme: ClassScheme) -> str | None:
    default = "classification" if cloud.las_codes else "label"
    return match_field(scheme.label_field or default, cloud.fields)


def has_las_labels(cloud: Cloud, scheme: ClassScheme) -> bool:
    """Whether the label field has the codes of the LAS standard."""
    return cloud.las_codes and find_label_field(cloud, scheme) == "classification"


def read_codes(cloud: Cloud, scheme: ClassScheme) -> np.ndarray:
    """Each point's code as the file has it. `read_meant_codes` gives what to train and score on."""
    name = find_label_field(cloud, scheme)
    if name is None and scheme.batch_fields and not (scheme.classes or scheme.label_field):
        return np.zeros(len(cloud), np.int64)
    if name is None:
        wanted = f"field {scheme.label_field!r}" if scheme.label_field else "label field"
        raise DataError(
            f"{cloud.name} has no {wanted}. Its fields are: {', '.join(cloud.fields) or 'none'}. "
            f"{unnamed_hint(cloud)}Name the one that holds the labels with --label-field; "
            "or, if each folder is a class of shapes, add --recipe classification."
        )
    codes = cloud.fields[name]
    if codes.ndim != 1 or codes.dtype.kind not in "biuf":
        raise DataError(f"{cloud.name}: the label field {name!r} must hold one number a point.")
    if codes.dtype.kind == "f":
        codes = np.where(np.isnan(codes), IGNORED, codes)
        whole = (np.abs(codes) < 2**31) & (codes == np.round(codes))
        if not whole.all():
            raise DataError(
                f"{cloud.name}: the label field {name!r} must hold whole numbers, but "
                f"{np.count_nonzero(~whole):,} are not, such as {codes[~whole][0]}."
            )
    return codes.astype(np.int64)


def read_meant_codes(cloud: Cloud, scheme: ClassScheme) -> np.ndarray:
    """Each point's code, with LAS's key points as ground unless a class lists their own code."""
    codes = read_codes(cloud, scheme)
    has_key_points = has_las_labels(cloud, scheme) and "scan_angle_rank" in cloud.fields
    if has_key_points and _LAS_KEY_POINT not in _classes_by_code(scheme):
        codes[codes == _LAS_KEY_POINT] = LAS_GROUND
    return codes


def holds_predictions(cloud: Cloud, scheme: ClassScheme) -> bool:
    """Whether kpconv wrote the label field. Naming it in the settings says that it was checked."""
    is_ours = find_label_field(cloud, scheme) in (*cloud._overwritten, *cloud.predicted_fields)
    return is_ours and scheme.label_field is None


def count_codes(codes: np.ndarray) -> Counter[int]:
    distinct, counts = np.unique(codes, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def usable_points(cloud: Cloud, scheme: ClassScheme) -> np.ndarray:
    """False for withheld points, for those at NaN, and for noise unless a class lists its code."""
    withheld = cloud.find("withheld")
    usable = np.ones(len(cloud), bool) if withheld is None else withheld == 0
    if np.isnan(cloud.xyz.max(initial=0)):  # A depth camera keeps the pixels that saw nothing.
        usable &= ~np.isnan(cloud.xyz).any(axis=1)
    if cloud.las_codes and "classification" in cloud.fields:
        is_label = find_label_field(cloud, scheme) == "classification"
        listed = {code for codes in scheme.classes.values() for code in codes if is_label}
        for code in set(LAS_NOISE) - listed:
            usable &= cloud.fields["classification"] != code
    return usable


def _classes_by_code(scheme: ClassScheme) -> dict[int, tuple[int, ...]]:
    found: dict[int, tuple[int, ...]] = {}
    for place, codes in enumerate(scheme.classes.values()):
        found |= {code: (*found.get(code, ()), place) for code in set(codes)}
    return found


def _label_sets(scheme: ClassScheme) -> list[tuple[int, ...]]:
    partial = {places for places in _classes_by_code(scheme).values() if len(places) > 1}
    # With no classes, one label that allows none lets the crops be placed as usual.
    return [(place,) for place in range(len(scheme.classes))] + sorted(partial) or [()]


def allowed_classes(scheme: ClassScheme) -> np.ndarray:
    """(labels, classes) bool. The first labels are the classes themselves.

    The rest are partial: a code that several classes list means "one of these".
    """
    sets = _label_sets(scheme)
    allowed = np.zeros((len(sets), len(scheme.classes)), bool)
    for row, places in zip(allowed, sets, strict=True):
        row[list(places)] = True
    return allowed


def classes_of(codes: np.ndarray, scheme: ClassScheme) -> np.ndarray:
    """The label of each code, as a row of `allowed_classes`, or IGNORED: int16."""
    return class_lookup(scheme)(codes)


def class_lookup(scheme: ClassScheme) -> Callable[[np.ndarray], np.ndarray]:
    """`classes_of`, prepared for many calls."""
    if not scheme.classes:
        return lambda codes: np.zeros(len(codes), np.int16)
    labels = {places: label for label, places in enumerate(_label_sets(scheme))}
    pairs = sorted((code, labels[places]) for code, places in _classes_by_code(scheme).items())
    known, classes = np.array(pairs).T

    def look_up(codes: np.ndarray) -> np.ndarray:
        places = np.searchsorted(known[:-1], codes)
        return np.where(known[places] == codes, classes[places], IGNORED).astype(np.int16)

    return look_up


def label_codes(scheme: ClassScheme) -> np.ndarray:
    """A code for each label, int32. Indexed by IGNORED, the last entry is IGNORED too."""
    codes = {places: code for code, places in _classes_by_code(scheme).items()}
    partial = [codes[places] for places in _label_sets(scheme)[len(scheme.classes) :]]
    return np.array([*class_codes(scheme), *partial, IGNORED], np.int32)


def label_names(scheme: ClassScheme) -> list[str]:
    names = list(scheme.classes)
    return [" or ".join(names[place] for place in places) for places in _label_sets(scheme)]


def ground_class(scheme: ClassScheme) -> int | None:
    """The place of the class named ground, or else of the one whose code is LAS's for it."""
    by_name = [place for place, name in enumerate(scheme.classes) if name.lower() == "ground"]
    by_code = [
        place
        for place, (name, codes) in enumerate(scheme.classes.items())
        if codes[0] == LAS_GROUND and not name.startswith("class_")  # a label that is only a number
    ]
    is_survey = scheme.task == "cloud_segmentation"
    return next(iter(by_name + by_code * (scheme.dataset is None)), None) if is_survey else None


def class_of_the_rest(las_codes: Collection[int], scheme: ClassScheme) -> int | None:
    """The class that would wrongly get a ground-only file's trees and roofs, or else None.

    `las_codes` are all those of one file. If none is vegetation or building, though the classes
    tell these from code 1, then that code only says that a point is not of the file's other codes.
    """
    owners, above_ground = _classes_by_code(scheme), {*LAS_VEGETATION, LAS_BUILDING}
    is_checked = scheme.label_field is not None or bool(scheme.edits)
    if is_checked or LAS_UNCLASSIFIED not in las_codes or not above_ground.isdisjoint(las_codes):
        return None
    if owners.get(LAS_GROUND) != (ground_class(scheme),):  # The codes are not LAS's.
        return None
    places = owners.get(LAS_UNCLASSIFIED, ())
    if len(places) != 1 or [owners.get(code) for code in las_codes].count(places) > 1:
        return None
    are_told_apart = any(owners.get(code, places) != places for code in above_ground)
    return places[0] if are_told_apart else None


def class_codes(scheme: ClassScheme) -> np.ndarray:
    """The code that predictions carry for each class."""
    codes = np.array([group[0] for group in scheme.classes.values()])
    return codes.astype(np.uint8 if codes.min() >= 0 and codes.max() <= 255 else np.int32)


def class_with_code(scheme: ClassScheme, code: int) -> int:
    """The place of the class whose predictions carry that code, or -1."""
    codes = [group[0] for group in scheme.classes.values()]
    return codes.index(code) if code in codes else -1


def is_among(codes: np.ndarray, listed: Collection[int]) -> np.ndarray:
    """As np.isin, which takes ten times as long for the bytes that LAS has."""
    if codes.dtype == np.uint8:
        return np.isin(np.arange(256), list(listed)).take(codes)
    return np.isin(codes, list(listed))
