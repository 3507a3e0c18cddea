"""The model code that every peer runs: the usual Pillow preprocessing, and ONNX Runtime."""

import io
import json
import os

import numpy as np
import onnxruntime
from PIL import Image

GRAPH, TTA, PORT = os.environ["GRAPH"], os.environ["TTA"], int(os.environ["PORT"])
RESIZE, FILTER = int(os.environ["RESIZE"]), Image.Resampling[os.environ["FILTER"]]
SCALES = json.loads(os.environ["SCALES"])
CORES = len(os.sched_getaffinity(0))
INSTANCES = int(os.environ["INSTANCES"])
MAX_BATCH = int(os.environ["MAX_BATCH"])
WAIT_MS = 2
CROP = 224


def resized(image, short_side):
    return image.resize([short_side * side // min(image.size) for side in image.size], FILTER)


def five_crops(image):
    pixels, right, bottom = np.asarray(image), image.width - CROP, image.height - CROP
    places = [(round(bottom / 2), round(right / 2)), (0, 0), (0, right), (bottom, 0), (bottom, right)]
    return [pixels[top : top + CROP, left : left + CROP] for top, left in places]


def googlenet_crops(image):
    """Three squares along the image: five crops of each, and each shrunk to a crop."""
    side = min(image.size)
    for share in (0, 0.5, 1):
        left, top = (round(share * (length - side)) for length in image.size)
        square = image.crop((left, top, left + side, top + side))
        yield from (*five_crops(square), np.asarray(resized(square, CROP)))


def with_mirrors(views):
    return np.stack([side for view in views for side in (view, view[:, ::-1])])


def crops(file):
    """The image's views, in a list of batches."""
    image = Image.open(io.BytesIO(file)).convert("RGB")
    if TTA == "multi-scale":
        return [with_mirrors([np.asarray(resized(image, scale))]) for scale in SCALES]
    if TTA == "googlenet-144":
        return [with_mirrors(googlenet_crops(resized(image, scale))) for scale in (256, 288, 320, 352)]
    views = five_crops(resized(image, RESIZE))
    return [with_mirrors(views) if TTA == "ten-crop" else np.stack(views[:1])]


class Network:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES // INSTANCES
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(GRAPH, options)

    def top_five(self, images):
        """For each image's views. Whole images differ in shape, so they must come one at a time."""
        votes = 0
        for views in zip(*images, strict=True):
            (logits,) = self._session.run(["logits"], {"pixels": np.concatenate(views)})
            powers = np.exp(logits - logits.max(axis=1, keepdims=True))
            votes += (powers / powers.sum(axis=1, keepdims=True)).reshape(len(images), -1, logits.shape[1])
        return np.argsort(-votes.mean(axis=1))[:, :5].tolist()
