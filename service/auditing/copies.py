"""Grouping images that are copies of each other: identical, or resized, re-encoded, mirrored or trimmed.

Each image is compared with its nearest neighbours, both by its features and by a small grey sketch.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cnnreg.images import read_image
from cnnreg.service.auditing.labels import Floats, Indices

SKETCH_SIDE = 16  # pixels
# A pair of copies reaches both cosines of either row: of its features, and of its sketches' detail. Among
# CIFAR's and ImageNet's different images, the features reach 0.8 and the detail 0.79, but never together.
_THRESHOLDS = ((0.5, 0.97), (0.85, 0.7))
_BLUR = 2  # pixels of a sketch; what remains after taking this blur away is its detail
_NEIGHBOURS = 4
_COMPARED_IN_FULL = 10_000  # images; beyond that, only those that share a cell
_CELLS_PER_IMAGE = 3
_ROWS_AT_ONCE = 1024


def sketch(content: bytes) -> NDArray[np.uint8]:
    """The image in grey, at SKETCH_SIDE pixels a side. Raises InputError."""
    pixels = read_image(content, 4 * SKETCH_SIDE).resized(SKETCH_SIDE, SKETCH_SIDE)
    return np.asarray(pixels.mean(2).round(), np.uint8)


def group_copies(features: Floats, sketches: NDArray[np.uint8], digests: NDArray[np.uint64]) -> Indices:
    """Each image's group, numbered from 0, or -1 if it has no copy. `features` have length 1."""
    _, distinct, versions = np.unique(digests, return_index=True, return_inverse=True)
    links = [np.stack([np.arange(len(digests)), distinct[versions]])]
    for vectors in (features, _mirror_invariant(sketches)):
        for first, second in (
            pairs for cell in _cells(vectors, distinct) for pairs in _nearest(vectors, cell)
        ):
            alike = np.einsum("ij,ij->i", features[first], features[second])
            detail = _detail_cosines(sketches[first], sketches[second])
            copies = np.any([(alike >= least) & (detail >= fine) for least, fine in _THRESHOLDS], axis=0)
            links.append(np.stack([first[copies], second[copies]]))
    pairs = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(len(digests),) * 2)
    groups = connected_components(graph, directed=False)[1]
    shared = np.bincount(groups) > 1
    return np.asarray(np.where(shared[groups], shared.cumsum()[groups] - 1, -1))


def _cells(features: Floats, rows: Indices) -> list[Indices]:
    """Overlapping sets of neighbours, around √N random images, so that the work grows as N√N."""
    if len(rows) <= _COMPARED_IN_FULL:
        return [rows]
    centres = features[np.random.default_rng(0).choice(rows, int(len(rows) ** 0.5), replace=False)]
    blocks = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
    nearest = np.concatenate([_largest(features[block] @ centres.T, _CELLS_PER_IMAGE) for block in blocks])
    members = rows[nearest.argsort(axis=None) // _CELLS_PER_IMAGE]
    return np.split(members, np.bincount(nearest.ravel()).cumsum()[:-1])


def _nearest(features: Floats, rows: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Pairs of an image and a near neighbour among `rows`."""
    if len(rows) < 2:
        return
    members, least = features[rows], min(least for least, _ in _THRESHOLDS)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        cosines = members[start : start + _ROWS_AT_ONCE] @ members.T
        np.fill_diagonal(cosines[:, start:], -1)
        nearest = _largest(cosines, min(_NEIGHBOURS, len(rows) - 1))
        near = np.take_along_axis(cosines, nearest, 1) >= least
        yield rows[start + near.nonzero()[0]], rows[nearest[near]]


def _largest(values: Floats, count: int) -> Indices:
    return values.argpartition(-count)[:, -count:].copy()


def _detail_cosines(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> Floats:
    """For each pair of sketches, as they are or with one mirrored, whichever is higher."""
    ours, theirs = _detail(first), _detail(second)
    return np.asarray(np.maximum((ours * theirs).sum((1, 2)), (ours * theirs[..., ::-1]).sum((1, 2))))


def _mirror_invariant(sketches: NDArray[np.uint8]) -> Floats:
    """Vectors of length 1 that an image shares with its mirror image: its detail, folded in half."""
    detail = _detail(sketches)
    folded = (detail + detail[..., ::-1])[..., : SKETCH_SIDE // 2].reshape(len(detail), -1)
    return np.asarray(folded / np.linalg.norm(folded, axis=1, keepdims=True).clip(1e-6))


def _detail(sketches: NDArray[np.uint8]) -> Floats:
    fine = sketches - gaussian_filter(sketches, (0, _BLUR, _BLUR), output=np.float32)
    # A blank image has only rounding errors for detail, which must not be scaled up.
    return np.asarray(fine / np.linalg.norm(fine, axis=(1, 2), keepdims=True).clip(1))
