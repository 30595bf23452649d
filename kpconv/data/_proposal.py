"""Settings proposed from the surveys of a user's training files."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from kpconv.cloud import match_field
from kpconv.config import Config
from kpconv.data._channels import fields_of, is_plain_field
from kpconv.data._labels import LAS_CLASS_NAMES
from kpconv.data._survey import Survey, pool_moments
from kpconv.errors import DataError

_CELLS_IN_A_RADIUS = 33
_ROUND_SIZES = np.outer(10.0 ** np.arange(-4, 4), [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel()


def propose(surveys: Sequence[Survey], config: Config) -> Config:
    """Fill in the classes, the features, the cell and the radius, unless they were given."""
    surveys = [survey for survey in surveys if survey.points]
    if not surveys:
        raise DataError("The training data holds no points.")
    given = config.model_fields_set
    proposal: dict[str, Any] = {}
    if not config.classes:
        proposal["classes"] = _classes(surveys)
    if "features" not in given:
        proposal["features"] = _features(surveys)
    if "cell_size" not in given:
        proposal["cell_size"] = _cell_size(surveys)
    config = config.replace(**proposal)
    if "crop_radius" not in given:
        config = config.replace(crop_radius=_round(_CELLS_IN_A_RADIUS * config.cell_size))
    return config.replace(feature_scaling=_scaling(surveys, config) | config.feature_scaling)


def propose_shape_cell(surveys: Sequence[Survey], config: Config) -> float:
    """About the spacing of the points, but with no more than a hundred cells across a shape."""
    cells = []
    for survey in surveys:
        size = float(np.linalg.norm([survey.span(axis) for axis in range(3)]))
        if size > 0:
            cells.append(
                max(survey.spacing, size / 100) * (2 / size if config.normalize_shapes else 1)
            )
    if not cells:
        raise DataError("No training shape has more than one point.")
    return _round(float(np.median(cells)))


def _round(size: float) -> float:
    return float(f"{_ROUND_SIZES[np.abs(np.log(_ROUND_SIZES / size)).argmin()]:.2g}")


def _classes(surveys: Sequence[Survey]) -> dict[str, list[int]]:
    counts = sum((Counter(dict(survey.codes)) for survey in surveys), Counter[int]())
    if len(counts) < 2:
        raise DataError(
            f"Every training point has the label {next(iter(counts))}, so there is nothing to "
            "learn. If the labels are in another field, name it with --label-field."
        )
    names = LAS_CLASS_NAMES if all(survey.las_codes for survey in surveys) else {}
    return {names.get(code, f"class_{code}"): [code] for code in sorted(counts)}


def _moments(survey: Survey, field: str) -> tuple[float, float] | None:
    name = match_field(field, survey.moments)
    return None if name is None else survey.moments[name]


def _varies_everywhere(surveys: Sequence[Survey], feature: str) -> bool:
    moments = [_moments(survey, field) for survey in surveys for field in fields_of(feature)]
    return all(found is not None and found[1] > 0 for found in moments)


def _features(surveys: Sequence[Survey]) -> list[str]:
    # Intensity is left out: its scale and its meaning change from one survey to the next.
    from_fields = [name for name in ("returns", "color") if _varies_everywhere(surveys, name)]
    return ["one", *from_fields, "height", "relief"]


def _cell_size(surveys: Sequence[Survey]) -> float:
    """About the spacing of the points, but large enough for a crop to see the scene's objects."""

    def typical(values: list[float]) -> float:
        weights = [survey.points for survey in surveys]
        return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))

    spacing = typical([survey.spacing for survey in surveys])
    height = typical([survey.span(2) for survey in surveys])
    return _round(max(spacing, min(height / 80, 0.25), 1e-4))


def _scaling(surveys: Sequence[Survey], config: Config) -> dict[str, tuple[float, float]]:
    scaling = {}
    for feature in filter(is_plain_field, config.features):
        parts = [(s.points, *m) for s in surveys if (m := _moments(s, fields_of(feature)[0]))]
        # A missing or non-finite field is reported, with its file, when it is read.
        if parts and np.isfinite(parts).all():
            mean, variance = pool_moments(parts)
            scaling[feature] = (mean, variance**0.5 or 1.0)
    return scaling
