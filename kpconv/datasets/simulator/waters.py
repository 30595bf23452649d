"""Seas, rivers and ponds as a laser sees them, and the dry flats that are so like them."""

from dataclasses import dataclass

import numpy as np

from kpconv.datasets.simulator.landforms import reshape
from kpconv.datasets.simulator.scene import GROUND, VEGETATION, WATER, Field, Frame, Scene
from kpconv.datasets.simulator.surfaces import (
    central_frame,
    from_ragged_line,
    from_ragged_ring,
    smooth_terrain,
    texture,
)

_DEEPEST = 3.0  # metres of bed below the level, which is more than any trough


@dataclass(frozen=True)
class Bank:
    """The profile from the waterline up to the land: a gentle beach, and then a slope."""

    height: float  # of the lowest land nearby, above the water
    degrees: float
    beach: float = 0  # metres wide
    gradient: float = 0.3  # of the beach, and of the bed beyond it
    overhang: float = 0  # how far crowns reach out over the beach or the water


@dataclass(frozen=True)
class Basin:
    """A hollow that is ready to be filled."""

    shore: Field  # the distance from the waterline, negative on the water
    bank: Bank
    level: float
    run: float  # the width of the slope on the map


def add_sea(scene: Scene) -> None:
    """With a beach, and dunes, a dike or a sea wall behind it."""
    beach = scene.draw(3, 70)
    bank = Bank(scene.draw(1.5, 6), scene.draw(8, 80), beach, scene.draw(0.6, 1.5) / beach)
    fill_with_sea(scene, dig(scene, from_ragged_line(scene, scene.draw(1, 15)), bank))


def add_river(scene: Scene) -> None:
    """From a ditch to a river 120 m wide."""
    shore = river_shore(scene, central_frame(scene), scene.draw(1.5, 60))
    fill_with_calm_water(scene, dig(scene, shore, _inland_bank(scene)))


def add_pond(scene: Scene) -> None:
    """Or a lake."""
    shore = from_ragged_ring(scene, scene.side * scene.draw(0.06, 0.55))
    fill_with_calm_water(scene, dig(scene, shore, _inland_bank(scene)))


def add_still_lake(scene: Scene) -> None:
    """Right below the aircraft, or full of weed, it sends back as many pulses as the land does.

    Only its level, and the shore that rises all around it, say that it is water.
    """
    shore = from_ragged_ring(scene, scene.side * scene.draw(0.05, 0.4))
    bank = Bank(scene.draw(0.1, 1.5), scene.draw(3, 40), overhang=scene.rng.uniform(0, 3))
    fill_with_calm_water(scene, dig(scene, shore, bank), shares=(0.4, 3))


def add_level_field(scene: Scene) -> None:
    """A polder, a flood plain or a pitch: sunk like a pond, but every pulse comes back."""
    frame, halves = central_frame(scene), scene.side * scene.rng.uniform(0.12, 0.5, 2)

    def from_rectangle(xy: np.ndarray) -> np.ndarray:
        return (np.abs(frame.local(xy)) - halves).max(axis=1)

    edge = from_rectangle if scene.chance(0.6) else from_ragged_ring(scene, halves[0])
    basin = dig(scene, edge, Bank(scene.draw(0.1, 2), scene.draw(5, 45), gradient=0))
    bumps, bump = texture(scene, scene.draw(20, 100), 2), scene.draw(0.01, 0.1)
    furrow, spacing = scene.draw(0.01, 0.08) * scene.chance(0.4), scene.draw(0.7, 8)
    fall = scene.draw(0.0005, 0.01)

    def floor(xy: np.ndarray) -> np.ndarray:
        along, across = frame.local(xy).T
        furrows = furrow * np.sin(2 * np.pi * across / spacing)
        return basin.level + bump * bumps(xy) + furrows - fall * np.abs(along)

    scene.cover(edge(scene.xy) < 0, floor, GROUND)
    scene.fit_terrain()


def river_shore(scene: Scene, valley: Frame, half_width: float) -> Field:
    """It bends about the frame's first axis, and crosses it at the origin. Some are canals."""
    is_canal = scene.chance(0.25)
    length = max(half_width, 8) * scene.draw(15, 50) / (2 * np.pi)
    bend = 0 if is_canal else length * scene.rng.uniform(-0.6, 0.6)
    bays, ragged = texture(scene, 60, 3), 0 if is_canal else half_width * scene.draw(0.03, 0.2)

    def shore(xy: np.ndarray) -> np.ndarray:
        along, across = valley.local(xy).T
        middle = bend * (1 - np.cos(along / length))
        return np.abs(across - middle) - half_width + ragged * bays(xy)

    return shore


def _inland_bank(scene: Scene) -> Bank:
    overhang = scene.rng.uniform(0, 5)
    return Bank(scene.draw(0.15, 3), scene.rng.uniform(8, 85), overhang=overhang)


def dig(scene: Scene, shore: Field, bank: Bank, crags: Field | None = None) -> Basin:
    """Lower the land to a bare bed. `crags` roughens the bed, the beach and the slope."""
    land, distance = smooth_terrain(scene), shore(scene.xy)
    heights = land(scene.xy)
    near = distance <= max(bank.beach + 15, distance.min())
    level = float(heights[near].min()) - bank.height
    brink = near & (distance >= min(0, distance[near].max()))
    run = (float(np.median(heights[brink])) - level) / np.tan(np.radians(bank.degrees))

    def rise(xy: np.ndarray) -> np.ndarray:
        inland = shore(xy)
        bed = level + np.maximum(bank.gradient * np.minimum(inland, bank.beach), -_DEEPEST)
        lowered = np.interp(inland - bank.beach, [0, run], [1, 0])
        lift = lowered * (bed - land(xy))
        if crags is not None:
            lift += crags(xy) * np.interp(inland - bank.beach, [run, run + 8], [1, 0])
        return lift

    is_crown = (scene.codes == VEGETATION) | ~scene.is_last
    is_crown &= (scene.xyz[:, 2] > heights + 3) & (distance > bank.beach - bank.overhang)
    scene.cover((distance < bank.beach) & ~is_crown, land, GROUND)
    reshape(scene, rise)
    return Basin(shore, bank, level, run)


def fill_with_sea(scene: Scene, basin: Basin) -> None:
    """Swell and chop, with surf that sends every pulse back."""
    frame, length, swell = scene.frame(), scene.draw(10, 120), scene.draw(0.02, 0.5)
    groups, chop = texture(scene, 3 * length, length / 2), texture(scene, scene.draw(3, 20), 1, 2)
    swell, roughness = min(swell, length / 40), scene.draw(0.015, 0.15)
    strip, tide = scene.frame(), scene.rng.uniform(-0.4, 0.4) * scene.chance(0.25)

    def surface(xy: np.ndarray) -> np.ndarray:
        phase = 2 * np.pi * frame.local(xy)[:, 0] / length + groups(xy)
        waves = swell * np.sin(phase) + roughness * chop(xy)
        waves += tide * (strip.local(xy)[:, 0] > 0)
        return basin.level + waves * np.interp(basin.shore(xy), [-30, 0], [1, 0.25])

    _submerge(scene, basin, surface)
    _mirror_pulses_away(scene, basin, scene.draw(0.02, 1.5), scene.draw(5, 80))


def fill_with_calm_water(
    scene: Scene, basin: Basin, shares: tuple[float, float] = (0.002, 0.6)
) -> None:
    """The share of pulses that come back is drawn from `shares`. Usually, most of it is a hole."""
    ripples, height = texture(scene, scene.draw(2, 20), 0.8), scene.draw(0.003, 0.05)
    _submerge(scene, basin, lambda xy: basin.level + height * ripples(xy))
    _mirror_pulses_away(scene, basin, scene.draw(*shares), scene.draw(0.15, 2))


def _submerge(scene: Scene, basin: Basin, surface: Field) -> None:
    """The waterline falls where the surface meets the bed, so rocks stand out of it."""
    is_bed = (scene.codes == GROUND) & (basin.shore(scene.xy) < basin.bank.beach + 1)
    scene.cover(is_bed & (scene.xyz[:, 2] < surface(scene.xy)), surface, WATER)
    scene.fit_terrain()


def _mirror_pulses_away(scene: Scene, basin: Basin, share: float, fringe: float) -> None:
    """A `share` of echoes remains, and more by the shore, in patches and below the aircraft."""
    rows = np.flatnonzero((scene.codes == WATER) & (basin.shore(scene.xy) < basin.bank.beach + 1))
    xy = scene.xy[rows]
    patches = texture(scene, scene.draw(15, 150), 2, scene.draw(1, 4))(xy)
    echoes = share * np.exp(scene.rng.uniform(0.2, 2) * patches)
    if scene.chance(0.6):
        echoes += scene.rng.uniform(0.3, 1) * np.exp(np.minimum(basin.shore(xy), 0) / fringe)
    if len(rows) and scene.chance(0.45):
        track = Frame(scene.rng.choice(xy), scene.rng.uniform(0, np.pi))
        off_nadir = track.local(xy)[:, 1] / scene.draw(5, 70) + 0.15 * patches
        echoes += scene.draw(0.2, 1.5) * np.exp(-(off_nadir**2))
    kept = np.ones(len(scene.xyz), bool)
    kept[rows] = scene.rng.random(len(rows)) < np.minimum(echoes, scene.rng.uniform(0.6, 1.1))
    scene.keep(kept)
