"""Resize, crop, mirror, convert and normalise a whole batch of views in one kernel."""

import math
import warnings
from typing import Any

import cupy as cp
from cupyx import jit

from cnnreg.service.inference.cuda.colour import LEVELS, STEP
from cnnreg.service.inference.cuda.layout import (
    ADDRESS,
    COLOURS,
    COLUMN_STEP,
    HEIGHT,
    MEMORY_START,
    ROW_STEP,
    WIDTH,
)
from cnnreg.service.inference.views import BICUBIC, LANCZOS, NEAREST

# The view's columns, which follow its raster's in the kernel's table.
_MIRROR, _CANVAS_HEIGHT, _CANVAS_WIDTH, _STYLE, _TOP, _LEFT, _HEIGHT, _WIDTH = range(COLOURS + 1, COLOURS + 9)
_PI = math.pi


def compiled(function: Any, *, device: bool = False) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # CuPy calls its JIT experimental
        return jit.rawkernel(device=device)(function)


def _device_rawkernel(function: Any) -> Any:
    """Compile a helper of the kernel. CuPy warns of a decorator without "rawkernel" in its name."""
    return compiled(function, device=True)


@_device_rawkernel
def _weight(distance: Any, support: Any) -> Any:
    """Pillow's filters, by their support: the tent (1), Keys's cubic with a = -0.5 (2), and Lanczos (3)."""
    t = cp.abs(distance)
    if support == cp.float32(1):
        return cp.float32(1) - t
    if support == cp.float32(3):
        angle = max(cp.float32(_PI) * t, cp.float32(1e-4))
        return support * cp.sin(angle) * cp.sin(angle / support) / (angle * angle)
    if t < cp.float32(1):
        return (cp.float32(1.5) * t - cp.float32(2.5)) * t * t + cp.float32(1)
    return ((cp.float32(2.5) - cp.float32(0.5) * t) * t - cp.float32(4)) * t + cp.float32(2)


@_device_rawkernel
def _nearest(place: Any, source_side: Any, canvas_side: Any) -> Any:
    """The source pixel that Pillow takes. It adds up steps, whose rounding decides the frequent ties."""
    step = cp.float64(source_side) / cp.float64(canvas_side)
    position = step * 0.5
    for _ in range(place):
        position += step
    return cp.float32(cp.int32(position))


@_device_rawkernel
def _clipped(level: Any) -> Any:
    return min(max(level, cp.float32(0)), cp.float32(255))


def cut_views(memory: Any, table: Any, normalization: Any, views: Any) -> None:
    """One thread for each output pixel takes the weighted mean of the source pixels under it.

    That is Pillow's antialiased filter: along each row, and then down. As on a CPU, a profile is applied
    after it, here by trilinear interpolation in a colour table. `layout.kernel_table` describes `table`, and
    `normalization` has each channel's gain, then its bias.
    """
    x, y, n = jit.grid(3)
    if y < views.shape[1] and x < views.shape[2]:
        half, one = cp.float32(0.5), cp.float32(1)
        height, width, style = cp.int32(table[n, HEIGHT]), cp.int32(table[n, WIDTH]), table[n, _STYLE]
        canvas_height, canvas_width = table[n, _CANVAS_HEIGHT], table[n, _CANVAS_WIDTH]
        canvas_y = table[n, _TOP] + y
        canvas_x = table[n, _LEFT] + x + table[n, _MIRROR] * (table[n, _WIDTH] - 1 - 2 * cp.int32(x))
        inside = canvas_y >= 0 and canvas_y < canvas_height and canvas_x >= 0 and canvas_x < canvas_width
        red, green, blue = (
            cp.float32(style >> 8 & 255),
            cp.float32(style >> 16 & 255),
            cp.float32(style >> 24),
        )
        if inside:
            zoom_y = cp.float32(height) / cp.float32(canvas_height)
            zoom_x = cp.float32(width) / cp.float32(canvas_width)
            # In source pixels, with pixel i centred on i.
            centre_y = (cp.float32(canvas_y) + half) * zoom_y - half
            centre_x = (cp.float32(canvas_x) + half) * zoom_x - half
            if (style & NEAREST) != 0:  # a tent right on one pixel, which gives the others no weight
                centre_y = _nearest(canvas_y, height, canvas_height)
                centre_x = _nearest(canvas_x, width, canvas_width)
                zoom_y, zoom_x = one, one
            support = cp.float32(3 if (style & LANCZOS) != 0 else 2 if (style & BICUBIC) != 0 else 1)
            radius_y, radius_x = support * max(zoom_y, one), support * max(zoom_x, one)
            rate_y, rate_x = support / radius_y, support / radius_x
            first_row = max(cp.int32(centre_y - radius_y + one), cp.int32(0))
            first_column = max(cp.int32(centre_x - radius_x + one), cp.int32(0))
            end_row = min(cp.int32(centre_y + radius_y + one), height)
            end_column = min(cp.int32(centre_x + radius_x + one), width)
            origin = table[n, ADDRESS] - MEMORY_START
            row_step, column_step = table[n, ROW_STEP], table[n, COLUMN_STEP]
            red, green, blue, mass = cp.float32(0), cp.float32(0), cp.float32(0), cp.float32(0)
            for row in range(first_row, end_row):
                row_red, row_green, row_blue = cp.float32(0), cp.float32(0), cp.float32(0)
                row_mass = cp.float32(0)
                for column in range(first_column, end_column):
                    weight = _weight((cp.float32(column) - centre_x) * rate_x, support)
                    at = origin + row * row_step + column * column_step
                    row_red += weight * memory[at]
                    row_green += weight * memory[at + 1]
                    row_blue += weight * memory[at + 2]
                    row_mass += weight
                # A wide filter overshoots at edges, and Pillow clips that after each of its two passes.
                weight, per_mass = _weight((cp.float32(row) - centre_y) * rate_y, support), one / row_mass
                red += weight * _clipped(row_red * per_mass)
                green += weight * _clipped(row_green * per_mass)
                blue += weight * _clipped(row_blue * per_mass)
                mass += weight
            red, green, blue = _clipped(red / mass), _clipped(green / mass), _clipped(blue / mass)
        colours = table[n, COLOURS] - MEMORY_START
        if inside and colours >= 0:
            step, last = cp.float32(STEP), cp.int32(LEVELS - 2)
            at_red, at_green, at_blue = red / step, green / step, blue / step
            first_red, first_green = min(cp.int32(at_red), last), min(cp.int32(at_green), last)
            first_blue = min(cp.int32(at_blue), last)
            red, green, blue = cp.float32(0), cp.float32(0), cp.float32(0)
            for r in range(first_red, first_red + cp.int32(2)):
                for g in range(first_green, first_green + cp.int32(2)):
                    for b in range(first_blue, first_blue + cp.int32(2)):
                        share = (one - cp.abs(cp.float32(r) - at_red)) * (
                            one - cp.abs(cp.float32(g) - at_green)
                        )
                        share *= one - cp.abs(cp.float32(b) - at_blue)
                        entry = colours + 3 * ((r * LEVELS + g) * LEVELS + b)
                        red += share * memory[entry]
                        green += share * memory[entry + 1]
                        blue += share * memory[entry + 2]
        views[n, y, x, 0] = cp.float16(cp.floor(red + half) * normalization[0, 0] + normalization[1, 0])
        views[n, y, x, 1] = cp.float16(cp.floor(green + half) * normalization[0, 1] + normalization[1, 1])
        views[n, y, x, 2] = cp.float16(cp.floor(blue + half) * normalization[0, 2] + normalization[1, 2])
