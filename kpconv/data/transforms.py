"""Hands a crop to a transform as a `Cloud`, and makes crops again of what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kpconv.cloud import Cloud
from kpconv.data.batch_fields import TYPES, follow
from kpconv.data.crops import Context, Crop
from kpconv.errors import DataError
from kpconv.features.table import with_channels
from kpconv.geometry.arguments import times
from kpconv.settings import Batching

Transform = Callable[[Cloud, np.random.Generator], Cloud | Sequence[Cloud]]
Draw = Callable[[np.random.Generator], Crop]

_NORMALS = ("nx", "ny", "nz")
_MOST_UNEXPLAINED = 0.25  # of the points' squared motion, for a linear map to stand for it


@dataclass(frozen=True, eq=False)
class CropCloud(Cloud):
    """A crop's cells, in metres about its centre. docs/research.md lists the fields."""

    context: Cloud | None = field(default=None, kw_only=True)  # the coarse cells around it
    # Draws one more crop of the same split, to be mixed with this one.
    another: Callable[[np.random.Generator], "CropCloud"] | None = field(
        default=None, kw_only=True, repr=False
    )


def field_name(ours: str, settings: Batching) -> str:
    """A field of the user's keeps its name, as in a file."""
    return f"kp_{ours}" if ours in settings.batch_fields else ours


def apply_transform(
    transform: Transform, crop: Crop, rng: np.random.Generator, settings: Batching, draw: Draw
) -> list[Crop]:
    """A user's transform, whose result is checked. A view with no point is left out."""
    crops = CropsAsClouds(settings, draw)
    result = transform(crops.as_cloud(crop, copy=True), rng)
    views = result if isinstance(result, list | tuple) else [result]
    return [crops.as_crop(crops.followed(view)) for view in map(crops.checked, views) if len(view)]


class _Given(NamedTuple):
    crop: Crop
    first: int  # the `index` of its first point


class CropsAsClouds:
    """Converts both ways. The field `index` numbers the points of every crop that it is given."""

    def __init__(self, settings: Batching, draw: Draw | None = None) -> None:
        self._settings, self._draw, self._given = settings, draw, list[_Given]()
        self._label, self._index = field_name("label", settings), field_name("index", settings)
        self._features = {
            field_name(feature.name, settings): (feature, own)
            for feature, own in with_channels(settings.features)
            if own.start != own.stop
        }

    def as_cloud(self, crop: Crop, copy: bool = False) -> CropCloud:
        """With `copy`, its arrays may be changed in place."""
        first = sum(len(given.crop) for given in self._given)
        self._given.append(_Given(crop, first))
        fields = self._fields_of(crop) | {self._index: np.arange(first, first + len(crop))}
        xyz, context = crop.points, crop.context
        if copy:
            xyz, fields = xyz.copy(), {name: values.copy() for name, values in fields.items()}
            context = context and Context(context.points.copy(), context.channels.copy())
        around = context and Cloud(context.points, self._by_feature(context.channels))
        return CropCloud(xyz, fields, name="the crop", context=around, another=self._another)

    def as_crop(self, cloud: CropCloud) -> Crop:
        fields, (crop, _), around = dict(cloud.fields), self._given[0], cloud.context
        rows = np.concatenate([given.crop.rows for given in self._given])[fields.pop(self._index)]
        return replace(
            crop,
            rows=rows,
            points=cloud.xyz,
            channels=self._channels_of(cloud),
            labels=fields.pop(self._label),
            closeness=np.ones(len(rows)),
            context=None if around is None else Context(around.xyz, self._channels_of(around)),
            fields={name: values for name, values in fields.items() if name not in self._features},
        )

    def checked(self, cloud: Any) -> Cloud:
        if not isinstance(cloud, Cloud):
            raise DataError(
                f"The transform returned a {type(cloud).__name__}. It must return a kpconv.Cloud, "
                "or a list of them."
            )
        _check_has_fields(
            "crop", cloud, self._fields_of(self._given[0].crop) | {self._index: np.arange(0)}
        )
        given = self._given[0].crop.context
        if given is not None and (context := getattr(cloud, "context", None)) is not None:
            _check_has_fields("context", context, self._by_feature(given.channels))
        count, index = sum(len(each.crop) for each in self._given), cloud.fields[self._index]
        if ((index < 0) | (index >= count)).any():
            raise DataError(
                f"The transform changed the field {self._index!r}, which says where each point "
                "came from. Keep it, and give a new point the value of an old one."
            )
        fields = {name: _as_in_a_batch(name, values) for name, values in cloud.fields.items()}
        return replace(cloud, fields=fields)

    def followed(self, cloud: Cloud) -> CropCloud:
        """What the transform left as it was goes with the points: directions, lengths and context.

        It follows the linear map that is nearest to their motion, for each crop that has any left.
        """
        settings, fields, contexts = self._settings, dict(cloud.fields), list[Context]()
        normals = [name for name, (f, _) in self._features.items() if f.fields == _NORMALS]
        kinds = dict.fromkeys(normals, "normal") | settings.field_kinds
        for crop, first in self._given:
            places = fields[self._index] - first
            own = np.flatnonzero((places >= 0) & (places < len(crop)))
            if len(own) == 0:
                continue
            matrix, shift = _nearest_motion(crop.points[places[own]], cloud.xyz[own])
            for name, before in self._fields_of(crop).items():
                if name in kinds and _are_same(fields[name][own], before[places[own]]):
                    fields[name] = fields[name].copy()
                    fields[name][own] = follow(name, kinds[name], fields[name][own], matrix)
            if crop.context is not None:
                channels = crop.context.channels.copy()
                for name in normals:
                    columns = self._features[name][1]
                    channels[:, columns] = follow(name, "normal", channels[:, columns], matrix)
                contexts.append(Context(times(crop.context.points, matrix) + shift, channels))
        return CropCloud(cloud.xyz, fields, context=self._context_of(cloud, contexts))

    def _context_of(self, cloud: Cloud, followed: list[Context]) -> Cloud | None:
        """Its positions and its features each stand as returned, if the transform changed them."""
        if not followed:
            return None
        xyz, channels = map(np.concatenate, zip(*followed, strict=True))
        fields, returned = self._by_feature(channels), getattr(cloud, "context", None)
        if returned is None:
            return Cloud(xyz, fields)
        old = [crop.context for crop, _ in self._given if crop.context is not None]
        same = [each for each in old if _are_same(each.points, returned.xyz)]
        if not same:
            return returned
        before = self._by_feature(same[0].channels)
        changed = {n: v for n in before if not _are_same(v := returned.fields[n], before[n])}
        if changed and len(followed) > 1:  # It no longer says which crop each cell goes with.
            return returned
        return Cloud(xyz, fields | changed)

    def _another(self, rng: np.random.Generator) -> CropCloud:
        assert self._draw is not None, "the loader says where other crops come from"
        return self.as_cloud(self._draw(rng), copy=True)

    def _fields_of(self, crop: Crop) -> dict[str, np.ndarray]:
        return {self._label: crop.labels, **self._by_feature(crop.channels), **crop.fields}

    def _by_feature(self, channels: np.ndarray) -> dict[str, np.ndarray]:
        return {name: channels[:, own] for name, (_, own) in self._features.items()}

    def _channels_of(self, cloud: Cloud) -> np.ndarray:
        like = self._given[0].crop.channels
        channels = np.empty((len(cloud), like.shape[1]), like.dtype)
        for name, (_, own) in self._features.items():
            channels[:, own] = cloud.fields[name]
        return channels


def _check_has_fields(what: str, cloud: Cloud, given: dict[str, np.ndarray]) -> None:
    if not np.isfinite(cloud.xyz).all():
        raise DataError(f"The transform returned a {what} with positions that are not finite.")
    for name, before in given.items():
        if (after := cloud.fields.get(name)) is None:
            raise DataError(
                f"The transform returned a {what} without the field {name!r}. Keep them all, as "
                "crop[rows] and kpconv.Cloud(xyz, crop.fields) do."
            )
        is_whole_still = before.dtype.kind == "f" or after.dtype.kind != "f"
        if after.shape[1:] != before.shape[1:] or not is_whole_still:
            raise DataError(
                f"The transform changed the {what}'s field {name!r} from {before.dtype} rows of "
                f"shape {before.shape[1:]} to {after.dtype} rows of shape {after.shape[1:]}. Keep "
                "its shape, and whole numbers whole."
            )


def _as_in_a_batch(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in TYPES:
        raise DataError(f"The transform returned the field {name!r}, which does not hold numbers.")
    return values.astype(TYPES[values.dtype.kind], copy=False)


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def _nearest_motion(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the shift that best take (N, 3) points to their new places.

    Motion that no such map explains, as of jitter or of a few moved points, counts as none.
    """
    middle, motion = before.mean(axis=0), after - before
    spread, drift = before - middle, motion.mean(axis=0)
    moments, pulls = (np.einsum("ni,nj->ij", spread, v) / len(spread) for v in (spread, motion))

    def fit(noise: float) -> tuple[np.ndarray, float]:
        # Along an axis on which the points spread less than the noise, nothing is taken to change.
        change = np.linalg.solve(moments + (noise + 1e-12) * np.eye(3), pulls)
        return change, float(np.square(motion - drift - times(spread, change)).sum(axis=1).mean())

    change, unexplained = fit(noise=fit(0)[1])
    if unexplained >= _MOST_UNEXPLAINED * np.square(motion).sum(axis=1).mean():
        return np.eye(3), np.zeros(3)
    return np.eye(3) + change, drift - middle @ change
