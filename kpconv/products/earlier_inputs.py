"""The tiles of a delivery's earlier calls, which a later call labels together with its own.

A roof that is cut by a tile's edge can pass for ground, unless the model sees both sides.
"""

from pathlib import Path

from kpconv.errors import KPConvError
from kpconv.inference.jobs import digest_input, input_content_of, was_made_from
from kpconv.io.formats import read_extent
from kpconv.products.facts import Facts
from kpconv.products.folder import DeliveryFolder
from kpconv.products.layout import map_scales
from kpconv.settings import Reading


def earlier_inputs(
    folder: DeliveryFolder, named: dict[Path, Path], reading: Reading
) -> dict[Path, Path]:
    """For each tile that is not among the `named` inputs and outputs: its input, and its LAZ.

    The LAZ stands in for an input that is gone or has changed, since it has all the points too.
    """
    tiles, outputs = folder.tiles(), set(named.values())
    repeats = folder.repeats(tiles)
    others = [name for name in tiles if folder.laz(name) not in outputs and name not in repeats]
    if not others:
        return {}
    # An input that was renamed or copied must not be its own neighbour.
    contents = {
        input_content_of(laz) if was_made_from(laz, path) else digest_input(path)
        for path, laz in named.items()
    }
    found = {}
    for name in others:
        laz, path = folder.laz(name), folder.input_of(name)
        if path is None or not was_made_from(laz, path):
            path = laz
        content = input_content_of(laz)
        if content and content not in contents and _reads_alike(path, tiles[name], reading):
            found[path] = laz
    return found


def _reads_alike(path: Path, facts: Facts, reading: Reading) -> bool:
    """Whether this call's settings give the file the units that it was delivered in."""
    try:
        head = read_extent(path, reading.columns, trust_header=True)[0]
        return map_scales(head, reading) == facts.scales
    except (KPConvError, OSError):
        return False
