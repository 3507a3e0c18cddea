"""Resize, crop and mirror a whole batch of views in one kernel."""

from typing import Any

import cupy as cp
from cupyx import jit


def cut_views(memory: Any, table: Any, views: Any) -> None:
    """One thread for each output pixel takes the tent-weighted mean of the source pixels under it.

    That is Pillow's antialiased bilinear filter. `layout.view_table` describes the table.
    """
    x, y, n = jit.grid(3)
    if y < views.shape[1] and x < views.shape[2]:
        half = cp.float32(0.5)
        height, width = cp.int32(table[n, 3]), cp.int32(table[n, 4])
        zoom_y = cp.float32(height) / cp.float32(table[n, 5])
        zoom_x = cp.float32(width) / cp.float32(table[n, 6])
        # In source pixels, with pixel i centred on i.
        centre_y = (cp.float32(table[n, 7] + y) + half) * zoom_y - half
        centre_x = (cp.float32(table[n, 8] + table[n, 9] * x) + half) * zoom_x - half
        radius_y, radius_x = max(zoom_y, cp.float32(1)), max(zoom_x, cp.float32(1))
        first_row = max(cp.int32(centre_y - radius_y + cp.float32(1)), cp.int32(0))
        first_column = max(cp.int32(centre_x - radius_x + cp.float32(1)), cp.int32(0))
        end_row = min(cp.int32(centre_y + radius_y + cp.float32(1)), height)
        end_column = min(cp.int32(centre_x + radius_x + cp.float32(1)), width)
        origin, row_step, column_step = table[n, 0], table[n, 1], table[n, 2]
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
        views[n, y, x, 0] = cp.uint8(red / mass + half)
        views[n, y, x, 1] = cp.uint8(green / mass + half)
        views[n, y, x, 2] = cp.uint8(blue / mass + half)
