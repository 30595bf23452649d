"""The LAS code that each class of a model is delivered under.

A class goes by its meaning, since a model may have been trained on any numbering.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kpconv.data.labels import (
    LAS_CLASS_NAMES,
    LAS_GROUND,
    LAS_NOISE,
    LAS_OVERLAP,
    LAS_UNCLASSIFIED,
    LAS_VEGETATION,
    LAS_WATER,
    ground_class,
)
from kpconv.errors import ModelError
from kpconv.settings import ClassScheme

LAS_BUILDING = 6
LAS_KEY_POINT, LAS_ROAD, LAS_BED = 8, 11, 40  # 8 is ground only in point formats 0 to 5.
TERRAIN = (LAS_GROUND, LAS_WATER, LAS_ROAD, LAS_BED)
_LAST_STANDARD_CODE = 22

# The codes that fit each name. The first is given to a class that has none of them.
_NAMES = {
    (LAS_GROUND,): "ground terrain soil bare_earth",
    (5, 3, 4): "vegetation veg tree shrub bush hedge natural trunk canopy",
    (3, LAS_GROUND): "grass lawn",
    (LAS_BUILDING,): "building roof facade house",
    LAS_NOISE: "noise low_noise",
    LAS_NOISE[::-1]: "high_noise",
    (LAS_WATER,): "water",
    (10,): "rail railway",
    (LAS_ROAD, LAS_GROUND): "road traffic_road road_marking parking footpath sidewalk pavement",
    (14, 13, 16): "wire power_line powerline utility_line cable conductor",
    (15,): "pylon pole",
    (17,): "bridge",
    (LAS_BED,): "bed riverbed seabed bathymetry",
    (LAS_UNCLASSIFIED,): "other unclassified never_classified unlabelled unlabeled clutter car "
    "truck vehicle bike fence pedestrian person bollard barrier trash street_furniture",
}
_CODES_OF_NAME: dict[str, tuple[int, ...]] = {
    **{name: (code,) for code, name in LAS_CLASS_NAMES.items()},
    **{name: codes for codes, names in _NAMES.items() for name in names.split()},
}
_NAME_OF_CODE = LAS_CLASS_NAMES | {0: "never classified", 1: "other", LAS_OVERLAP: "overlap"}
_NAME_OF_CODE |= {7: "low noise", 18: "high noise", LAS_BED: "bed", 41: "water surface"}


class Scheme(NamedTuple):
    codes: np.ndarray  # (classes,) uint8
    covered: frozenset[int]  # the codes of a LAS file that the model has a class for, less noise
    is_las: bool  # whether the model's own codes are those of LAS
    names: dict[int, str]  # of the model's classes whose codes LAS has no name for


def name_of_code(code: int, names: Mapping[int, str]) -> str:
    """LAS's name for it, or else the one in `names`."""
    return (_NAME_OF_CODE.get(code) or names.get(code) or f"code {code}").replace("_", " ")


def is_standard(code: int) -> bool:
    return code in _NAME_OF_CODE


def names_in(classes: Mapping[str, Sequence[int]]) -> dict[int, str]:
    """For each first code that LAS has no name for."""
    return {
        codes[0]: name for name, codes in classes.items() if codes and not is_standard(codes[0])
    }


def las_scheme(scheme: ClassScheme) -> Scheme:
    """A class whose name says nothing keeps its code only if the model is numbered as LAS is."""
    if (ground := ground_class(scheme)) is None:
        raise ModelError("The model has no class named ground, or with the code 2.")
    owns = [codes[0] for codes in scheme.classes.values()]
    meanings = [_meaning_of(name) for name in scheme.classes]
    is_las = scheme.dataset is None and not any(
        fitting and own not in fitting and 0 < own <= _LAST_STANDARD_CODE
        for own, fitting in zip(owns, meanings, strict=True)
    )
    is_las &= owns[ground] == LAS_GROUND
    codes = [_code_for(own, fitting, is_las) for own, fitting in zip(owns, meanings, strict=True)]
    codes[ground] = LAS_GROUND

    covered = set(codes) | (set(LAS_VEGETATION) if set(codes) & set(LAS_VEGETATION) else set())
    if is_las:
        covered |= {code for listed in scheme.classes.values() for code in listed}
    names = names_in({name: [code] for name, code in zip(scheme.classes, codes, strict=True)})
    return Scheme(np.array(codes, np.uint8), frozenset(covered - set(LAS_NOISE)), is_las, names)


def _meaning_of(name: str) -> tuple[int, ...]:
    plain = re.sub(r"[\W_]+", "_", name.lower())
    spellings = plain, plain.removesuffix("s"), plain.removesuffix("es")
    return next((_CODES_OF_NAME[word] for word in spellings if word in _CODES_OF_NAME), ())


def _code_for(own: int, fitting: tuple[int, ...], is_las: bool) -> int:
    if not (is_las and 0 < own <= 255):
        return fitting[0] if fitting else LAS_UNCLASSIFIED
    # A user's own code for cars says more than 1 does.
    return own if own in fitting or fitting in ((), (LAS_UNCLASSIFIED,)) else fitting[0]
