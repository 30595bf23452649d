"""Brings the settings of a checkpoint, an export or a settings file up to the current format.

Each step goes from one version to the next. A change to a setting's name or meaning, or to the
default of one that stored files lack, needs a new step.
"""

from collections.abc import Callable
from typing import Any

from kpconv.errors import KPConvError

Settings = dict[str, Any]

# The earliest files of version 1 lack these, and were made with these values.
_IMPLIED_IN_1: Settings = {
    "edits": [],
    "rooms": False,
    "holdout_shape": "strip",
    "force_unit": None,
    "up": "z",
    "batch_fields": [],
    "frozen_norms": 0.0,
    "neighbor_search": "radius",
    "head_norm": False,
    "outputs": None,
    "subclasses": {},
    "warmup_curve": "linear",
    "label_smoothing": 0.0,
    "focal_gamma": 0.0,
    "lovasz_weight": 0.0,
    "own_loss": None,
    "test_protocol": "single",
    "remember": 0.0,
    "rehearse": False,
    "freeze_encoder": False,
}
_NEW_IN_2: Settings = {
    "val_folders": "none",
    "z_unit": None,
    "check_up": False,
    "swap_up": False,
    "val_classes": [],
}
_NEW_IN_3: Settings = {
    "check_airborne": False,
    "judge_objects": False,
    "vector_fields": [],
    "length_fields": [],
    "heads": {},
    "own_blocks": {},
    "imports": {},
    "average_weights": 0.0,
    "best_by": None,
    "tag": None,
    "own_transform": None,
    "own_optimizer": None,
}
_NEW_IN_4: Settings = {"instances": None, "no_instance": 0, "instance_sizes": {}}
_NEW_IN_5: Settings = {"augment_lines": 0.0, "augment_mix": 0.0}


def _from_1(settings: Settings) -> Settings:
    if not _is_whole(settings):
        return settings
    settings = _IMPLIED_IN_1 | _NEW_IN_2 | settings
    if settings["up"] != "z":  # Normals were not turned with their points.
        features = settings["features"]
        settings["features"] = ["unturned_normals" if f == "normals" else f for f in features]
    elif settings.get("dataset") in ("ModelNet40", "ShapeNetPart"):  # Their reader swapped axes.
        settings |= {"up": "y", "swap_up": True}
    return settings


def _from_2(settings: Settings) -> Settings:
    return _NEW_IN_3 | settings if _is_whole(settings) else settings


def _from_3(settings: Settings) -> Settings:
    return _NEW_IN_4 | settings if _is_whole(settings) else settings


def _from_4(settings: Settings) -> Settings:
    return _NEW_IN_5 | settings if _is_whole(settings) else settings


def _is_whole(settings: Settings) -> bool:
    """A file that a person wrote has only some settings, and leaves the rest to be proposed."""
    return {"architecture", "trained_density", "save_kernel_points"} <= settings.keys()


_STEPS: list[Callable[[Settings], Settings]] = [_from_1, _from_2, _from_3, _from_4]
FORMAT_VERSION = len(_STEPS) + 1


def upgrade(settings: Settings, version: Any, name: object, error: type[KPConvError]) -> Settings:
    """`name` is that of the file, and `error` is raised if it is from a later release."""
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise error(
            f"{name} has format version {version}, and this kpconv reads versions up to "
            f"{FORMAT_VERSION}. Upgrade kpconv."
        )
    for step in _STEPS[int(version) - 1 :]:
        settings = step(settings)
    return settings
