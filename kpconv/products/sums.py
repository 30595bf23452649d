"""A tile's pixels, kept on disk, so that the tiles around it can be remade without its points.

The file is a cache: if it is lost, or is of other points, it is made again from the tile's LAZ.
"""

import hashlib
import json
import math
import zipfile
import zlib
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np

from kpconv.io.files import remove_remains, write_atomically
from kpconv.products.pixels import Key, Pixels

_FORMAT_VERSION = 2  # Version 1 had no roofs.

Digests = dict[str, str]  # of each block that holds some of a tile's points, by `name_of` it


class LostSumsError(Exception):
    """The file is missing or damaged, or is not the one that was expected."""


def name_of(key: Key) -> str:
    return "{} {}".format(*key)


def key_of(name: str) -> Key:
    i, j = name.split()
    return int(i), int(j)


def digest_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:20]


def save_sums(path: Path, pixels: Pixels) -> Digests:
    """A zip, with a member for each block: a line of JSON, and then the bytes of its layers."""
    digests = {}
    remove_remains(path)
    with (
        write_atomically(path) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for key in sorted(pixels.blocks):
            layers = [(name, at, _narrowed(values)) for name, at, values in pixels.used_parts(key)]
            heading = [(name, at, values.dtype.str, values.shape) for name, at, values in layers]
            parts = (json.dumps(heading).encode(), b"\n", *(v.tobytes() for *_, v in layers))
            archive.writestr(name_of(key), content := b"".join(parts))
            digests[name_of(key)] = hashlib.sha256(f"{key}".encode() + content).hexdigest()[:20]
        archive.comment = _label(digests)
    return digests


def load_sums(path: Path, digests: Digests, keys: Container[Key], pixels: Pixels) -> None:
    """Add those of a file's blocks to the pixels, all or none. Saving it gave the `digests`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.comment != _label(digests):
                raise LostSumsError(path)
            blocks = {key_of(name): archive.read(name) for name in digests if key_of(name) in keys}
    except (OSError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise LostSumsError(path) from None
    for key, content in blocks.items():
        start = content.index(b"\n") + 1
        for name, corner, dtype, shape in json.loads(content[:start]):
            values = np.frombuffer(content, dtype, math.prod(shape), start)
            pixels.merge(key, name, corner, values.reshape(shape))
            start += values.nbytes


def _narrowed(values: np.ndarray) -> np.ndarray:
    """In the smallest type that holds them, which is quicker to compress."""
    largest = max(int(values.max()), -int(values.min()))
    return values.astype(np.min_scalar_type(-largest - 1))


def _label(digests: Digests) -> bytes:
    content = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    return json.dumps({"format_version": _FORMAT_VERSION, "content": content}).encode()
