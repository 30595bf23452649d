"""The inputs of a delivery's earlier calls, which a later call labels together with its own.

A roof that is cut by a tile's edge can pass for ground, unless the model sees both sides.
"""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from kpconv.crs import horizontal_system
from kpconv.inference.jobs import was_made_from
from kpconv.products.choices import Choices, choices_of
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder

_log = logging.getLogger(__name__)

_WIDEST_GAP = 10  # metres between tiles that adjoin


def earlier_inputs(
    folder: DeliveryFolder, named: dict[Path, Path], choices: Choices
) -> dict[Path, Path]:
    """Each input that a call has not `named`, and its LAZ. It must be unchanged, and read alike."""
    paths, outputs, found = {path.resolve() for path in named}, set(named.values()), {}
    for name in folder.names():
        laz, path = folder.laz(name), folder.input_of(name)
        if laz in outputs or path is None or path in paths or not was_made_from(laz, path):
            continue
        if (own := choices_of(folder, name)) and _frame_of(own) == _frame_of(choices):
            found[path] = laz
    return found


def _frame_of(choices: Choices) -> dict[str, object]:
    """The columns may have been those of the control points."""
    return choices.reading.model_dump(exclude={"columns"})


def warn_of_missing_neighbors(
    folder: DeliveryFolder, written: Collection[Path], at_hand: Collection[str]
) -> None:
    """Of the delivered tiles that adjoin those just `written`, and whose inputs are not at hand."""
    tiles = folder.tiles() if written else {}
    new = [facts for name, facts in tiles.items() if folder.laz(name) in written]
    others = sorted(tiles.keys() - {*at_hand, *folder.repeats(tiles)})
    if missing := [name for name in others if any(_adjoin(tiles[name], each) for each in new)]:
        _log.warning(
            "The model saw nothing of the adjoining %s, as the input was not found as it was. "
            "Classes may be wrong along that edge. To mend them, name that input too.",
            missing[0] + (f" and {len(missing) - 1:,} more" if missing[1:] else ""),
        )


def _adjoin(first: Facts, second: Facts) -> bool:
    boxes = np.array([facts.bounds * facts.scales[0] for facts in (first, second)])
    gaps = boxes[:, 0].max(axis=0) - boxes[:, 1].min(axis=0)
    is_near = bool((gaps < _WIDEST_GAP).all())
    return is_near and horizontal_system(first.crs) == horizontal_system(second.crs)
