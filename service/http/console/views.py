"""Where a protocol looks in an image."""

import asyncio

import numpy as np
from msgspec import Struct

from cnnreg.images import probe
from cnnreg.service.http.endpoints import Call
from cnnreg.service.inference import protocols, views


class Views(Struct):
    width: int  # of the upright image
    height: int
    windows: list[list[float]]  # x0, y0, x1 and y1, as shares of those
    in_order: bool  # whether a protocol that stops early has seen just the first ones


async def views_of(call: Call) -> Views:
    header = await asyncio.to_thread(probe, await call.body())
    manifest = (await call.gateway.resolve(call.path["reference"])).versions[0].manifest
    passes = protocols.choose(call.query.tta or manifest.default_protocol, manifest).passes
    sizes = np.array([(header.height, header.width)])
    table = np.concatenate([views.split_tiles(each.views(sizes)[0]) for each in passes])
    start, canvas = table[:, views.CORNER], table[:, views.CANVAS]
    corners = np.stack([start / canvas, (start + table[:, views.SIZE]) / canvas], axis=1)
    return Views(header.width, header.height, corners[..., ::-1].reshape(-1, 4).tolist(), len(passes) == 1)
