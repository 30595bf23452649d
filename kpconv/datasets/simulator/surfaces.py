"""Surfaces that are kept as rasters, so that they are quick to look up at every point."""

import numpy as np
from scipy import ndimage

from kpconv.datasets.simulator.scene import Field, Frame, Scene

_TEXTURE_PIXELS = 256
_TERRAIN_PIXEL = 3.0  # metres


def texture(scene: Scene, longest: float, shortest: float, stretch: float = 1) -> Field:
    """Fractal noise between two wavelengths, with a standard deviation of 1."""
    pixel, frame = shortest / 2, scene.frame()
    rows, columns = np.fft.fftfreq(_TEXTURE_PIXELS, pixel), np.fft.rfftfreq(_TEXTURE_PIXELS, pixel)
    spectrum = np.fft.rfft2(scene.rng.normal(size=(_TEXTURE_PIXELS, _TEXTURE_PIXELS)))
    raster = np.fft.irfft2(spectrum / (rows[:, None] ** 2 + columns**2 + longest**-2))
    raster = (raster - raster.mean()) / raster.std()
    repeating = np.pad(raster, (0, 1), "wrap")

    def look_up(xy: np.ndarray) -> np.ndarray:
        places = frame.local(xy) / [pixel * stretch, pixel] % _TEXTURE_PIXELS
        return ndimage.map_coordinates(repeating, places.T, order=1)

    return look_up


def smooth_terrain(scene: Scene) -> Field:
    """The ground as it is now, without its small bumps. Later edits do not change it."""
    shape = (scene.xy.max(axis=0) / _TERRAIN_PIXEL).astype(int) + 2
    centres = np.indices(shape).reshape(2, -1).T * _TERRAIN_PIXEL
    raster = ndimage.gaussian_filter(scene.terrain(centres).reshape(shape), 1, mode="nearest")
    return lambda xy: ndimage.map_coordinates(
        raster, xy.T / _TERRAIN_PIXEL, order=1, mode="nearest"
    )


def central_frame(scene: Scene) -> Frame:
    """Turned at random, about a point that is more often near the middle than `Scene.frame`'s."""
    middle = scene.xy.max(axis=0) / 2
    frames = [scene.frame() for _ in range(3)]
    return min(frames, key=lambda frame: float(np.hypot(*(frame.origin - middle))))


def from_ragged_line(scene: Scene, ragged: float) -> Field:
    """The signed distance from a line with bays about `ragged` metres deep."""
    frame, bays = central_frame(scene), texture(scene, scene.draw(60, 250), 5)
    return lambda xy: frame.local(xy)[:, 1] + ragged * bays(xy)


def from_ragged_ring(scene: Scene, radius: float) -> Field:
    """The distance from a closed outline, negative inside."""
    frame, squash = central_frame(scene), [1, scene.draw(1, 2.5)]
    bays, ragged = texture(scene, 3 * radius, radius / 6), radius * scene.draw(0.03, 0.25)
    return lambda xy: np.hypot(*(frame.local(xy) * squash).T) - radius + ragged * bays(xy)
