"""Resize, crop, mirror, convert and normalise a whole batch of views in one kernel."""

from typing import Any

import cupy as cp
from cupyx import jit

from cnnreg.service.inference.cuda.colour import LEVELS, STEP
from cnnreg.service.inference.cuda.layout import MEMORY_START


def cut_views(memory: Any, table: Any, normalization: Any, views: Any) -> None:
    """One thread for each output pixel takes the tent-weighted mean of the source pixels under it.

    That is Pillow's antialiased bilinear filter. As on a CPU, a profile is applied after it, here by
    trilinear interpolation in a colour table. `layout.kernel_table` describes `table`, and `normalization`
    has each channel's gain, then its bias.
    """
    x, y, n = jit.grid(3)
    if y < views.shape[1] and x < views.shape[2]:
        half = cp.float32(0.5)
        height, width = cp.int32(table[n, 3]), cp.int32(table[n, 4])
        zoom_y = cp.float32(height) / cp.float32(table[n, 7])
        zoom_x = cp.float32(width) / cp.float32(table[n, 8])
        across = cp.int32(x) + table[n, 6] * (
            table[n, 12] - 1 - 2 * cp.int32(x)
        )  # from the right, if it is mirrored
        # In source pixels, with pixel i centred on i.
        centre_y = (cp.float32(table[n, 9] + y) + half) * zoom_y - half
        centre_x = (cp.float32(table[n, 10] + across) + half) * zoom_x - half
        radius_y, radius_x = max(zoom_y, cp.float32(1)), max(zoom_x, cp.float32(1))
        first_row = max(cp.int32(centre_y - radius_y + cp.float32(1)), cp.int32(0))
        first_column = max(cp.int32(centre_x - radius_x + cp.float32(1)), cp.int32(0))
        end_row = min(cp.int32(centre_y + radius_y + cp.float32(1)), height)
        end_column = min(cp.int32(centre_x + radius_x + cp.float32(1)), width)
        origin, row_step, column_step = table[n, 0] - MEMORY_START, table[n, 1], table[n, 2]
        red, green, blue, mass = cp.float32(0), cp.float32(0), cp.float32(0), cp.float32(0)
        for row in range(first_row, end_row):
            row_weight = radius_y - cp.abs(cp.float32(row) - centre_y)
            for column in range(first_column, end_column):
                weight = row_weight * (radius_x - cp.abs(cp.float32(column) - centre_x))
                at = origin + row * row_step + column * column_step
                red += weight * memory[at]
                green += weight * memory[at + 1]
                blue += weight * memory[at + 2]
                mass += weight
        red, green, blue = red / mass, green / mass, blue / mass
        colours = table[n, 5] - MEMORY_START
        if colours >= 0:
            one, step, last = cp.float32(1), cp.float32(STEP), cp.int32(LEVELS - 2)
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
