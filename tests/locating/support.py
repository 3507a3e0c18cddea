"""Coloured blocks at known places, and a model that sees nothing but colour."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import ExifTags, Image

from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Grid, Manifest, Origin, Preprocessing
from tests.support import encode

COLOURS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230)}
# For each EXIF orientation, what turns an upright picture into the stored one.
_STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def scene(size, *objects):
    image = Image.new("RGB", size, (110, 110, 110))
    for colour, box in objects:
        image.paste(COLOURS[colour], box)
    return image


def as_camera_saves(image, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = image.transpose(_STORED[orientation]) if orientation > 1 else image
    return encode(stored, "JPEG", exif=exif, quality=95)


def iou(first, second):
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    shared = max(width, 0) * max(height, 0)
    return shared / (sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (first, second)) - shared)


def register_spotter(registry, name, *, class_maps):
    """Its class maps are each colour's strength in cells of 2 pixels, and its window is 32 pixels."""
    outputs = ", float[n, 3, v, u] class_maps" if class_maps else ""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        spotter (uint8[n, h, w, 3] pixels) => (float[n, 3] logits, float[n, 3, y, x] score_map {outputs}) {{
            levels = Cast<to = 1>(pixels)
            planes = Transpose<perm = [0, 3, 1, 2]>(levels)
            class_maps = Conv<strides = [2, 2]>(planes, filters)
            score_map = AveragePool<kernel_shape = [16, 16]>(class_maps)
            logits = ReduceMean<axes = [2, 3], keepdims = 0>(score_map)
        }}""")
    filters = np.eye(3, dtype=np.float32)[:, :, None, None] * np.full((2, 2), 0.02, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(filters, "filters"))
    manifest = Manifest(
        network="onnx",
        preprocessing=Preprocessing(resize=32, crop=32, mean=(0,) * 3, std=(1,) * 3),
        labels=tuple(COLOURS),
        score_grid=Grid(stride=2, centre=15.5),
        class_grid=Grid(stride=2, centre=0.5) if class_maps else None,
        origin=Origin(kind="file"),
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "graph.onnx"))
        return registry.register(name, manifest, {CLASSIFIER: path, CONVOLUTIONAL: path})
