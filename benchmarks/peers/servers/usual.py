"""The model code that every peer runs: the usual Pillow preprocessing, and ONNX Runtime."""

import io
import os

import numpy as np
import onnxruntime
from PIL import Image

GRAPH, TTA, PORT = os.environ["GRAPH"], os.environ["TTA"], int(os.environ["PORT"])
CORES = len(os.sched_getaffinity(0))
INSTANCES = int(os.environ["INSTANCES"])
MAX_BATCH = int(os.environ["MAX_BATCH"])
WAIT_MS = 2


def crops(file):
    image = Image.open(io.BytesIO(file)).convert("RGB")
    size = [256 * side // min(image.size) for side in image.size]
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    right, bottom = size[0] - 224, size[1] - 224
    places = [(round(bottom / 2), round(right / 2)), (0, 0), (0, right), (bottom, 0), (bottom, right)]
    sides = [pixels, pixels[:, ::-1]]
    if TTA == "center":
        places, sides = places[:1], sides[:1]
    return np.stack([side[top : top + 224, left : left + 224] for side in sides for top, left in places])


class Network:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES // INSTANCES
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(GRAPH, options)

    def top_five(self, batch):
        """For each image's crops."""
        (logits,) = self._session.run(["logits"], {"pixels": np.concatenate(batch)})
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        votes = (powers / powers.sum(axis=1, keepdims=True)).reshape(len(batch), -1, logits.shape[1])
        return np.argsort(-votes.mean(axis=1))[:, :5].tolist()
