"""Colours that AVIF and HEIC state by number (CICP, from ITU-T H.273) instead of by an ICC profile."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.images.colour import Conversion

Floats = NDArray[np.float64]

# The x and y of red, green and blue. Any other code is taken as sRGB's.
_SRGB_PRIMARIES = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_PRIMARIES = {
    5: (0.64, 0.33, 0.29, 0.6, 0.15, 0.06),  # PAL
    **dict.fromkeys((6, 7), (0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),  # NTSC
    9: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    **dict.fromkeys((11, 12), (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)),  # P3
}
_D65 = (0.3127, 0.329)
_PQ, _HLG = 16, 18
_WHITE_NITS = 203  # where HDR puts a sheet of paper
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_STRIP_PIXELS = 2**16
_MOST_BOXES = 2**15  # as many properties as a file can refer to


class Cicp(NamedTuple):
    primaries: int
    transfer: int


def stated_in_avif(data: bytes) -> Cicp | None:
    """The codes of the primary image, which Pillow doesn't report. A gain map has its own."""
    try:
        meta = dict(_boxes(dict(_boxes(memoryview(data)))[b"meta"][4:]))
        groups = dict(_boxes(meta[b"iprp"]))
        properties = list(_boxes(groups[b"ipco"]))
        for number in _property_numbers(groups[b"ipma"], item=int.from_bytes(meta[b"pitm"][4:])):
            kind, body = properties[number - 1]
            if number and kind == b"colr" and bytes(body[:4]) == b"nclx":
                return Cicp(*struct.unpack_from(">HH", body, 4))
    except LookupError, struct.error:  # a bare sequence has no primary image
        pass
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The type and content of each box in a row of them."""
    for _ in range(_MOST_BOXES):
        if len(data) < 8:
            return
        (size, kind), start = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, start = int.from_bytes(data[8:16]), 16
        size = size or len(data)
        yield kind, data[start:size]
        data = data[size:]


def _property_numbers(associations: memoryview, item: int) -> list[int]:
    """The properties that an `ipma` box gives an item, counted from 1."""
    id_bytes, wide, at = 4 if associations[0] else 2, associations[3] & 1, 8
    code, mask = ("H", 0x7FFF) if wide else ("B", 0x7F)  # the top bit marks essential ones
    while True:
        count, first = associations[at + id_bytes], at + id_bytes + 1
        if int.from_bytes(associations[at : at + id_bytes]) == item:
            return [each & mask for each in struct.unpack_from(f">{count}{code}", associations, first)]
        at = first + (count << wide)


def _from_srgb(signal: Floats) -> Floats:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: Floats) -> Floats:
    root = signal ** (32 / 2523)
    share = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return np.asarray(share ** (8192 / 1305) * 10_000 / _WHITE_NITS)


def _from_hlg(signal: Floats) -> Floats:
    return np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )


# From a signal to light. The other codes, video's among them, are shown as sRGB's curve is.
_CURVES: dict[int, Callable[[Floats], Floats]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    _PQ: _from_pq,
    _HLG: _from_hlg,
}


def to_srgb(codes: Cicp) -> Conversion | None:
    """The conversion of L or RGB pixels. None if they are sRGB already."""
    if codes.primaries not in _PRIMARIES and codes.transfer not in _CURVES:
        return None
    light_of = _CURVES.get(codes.transfer, _from_srgb)(np.arange(256) / 255)
    to_xyz = _to_xyz(_PRIMARIES.get(codes.primaries, _SRGB_PRIMARIES))
    matrix = np.linalg.solve(_to_xyz(_SRGB_PRIMARIES), to_xyz).T
    boundaries = _from_srgb((np.arange(255) + 0.5) / 255)  # between sRGB's levels

    def convert(image: Image.Image) -> Image.Image:
        pixels = np.array(image.convert("RGB"))
        flat = pixels.reshape(-1, 3)
        for start in range(0, len(flat), _STRIP_PIXELS):  # a large picture in floats would take gigabytes
            strip = flat[start : start + _STRIP_PIXELS]
            light = light_of[strip]
            if codes.transfer == _HLG:  # its signal is the scene's light, which a display steepens
                light *= (light @ to_xyz[1])[:, None] ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
            light = light @ matrix
            if codes.transfer in (_PQ, _HLG):  # dim highlights to white's level, keeping their hue
                light /= light.max(axis=1, keepdims=True, initial=1)
            strip[:] = np.searchsorted(boundaries, light)
        return Image.fromarray(pixels)

    return convert


def _to_xyz(primaries: tuple[float, ...]) -> Floats:
    """The matrix from linear RGB with these primaries to CIE XYZ."""
    x, y = np.reshape([*primaries, *_D65], (4, 2)).T
    xyz = np.array([x, y, 1 - x - y]) / y
    return np.asarray(xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3]))
