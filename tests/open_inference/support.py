"""Triton's own client, and answers worked out without cnnreg."""

import io
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc as triton
from PIL import Image
from tritonclient.utils import np_to_triton_dtype

from cnnreg.registry.manifest import CLASSIFIER, Manifest, Origin, Preprocessing
from tests.support import encode, picture, tiny_weights

FILES = [encode(picture(seed=seed)) for seed in range(24)]
CAR = "car: 🚗"
OWN_LABELS = ("ship", CAR, "train")


def centre_crop(file):
    return np.asarray(Image.open(io.BytesIO(file)).resize((53, 40), Image.Resampling.BILINEAR))[4:36, 10:42]


def feature_maps(files, seed=0):
    cells = (np.stack([centre_crop(file) for file in files]) / 127.5 - 1).reshape(-1, 8, 4, 8, 4, 3)
    return np.einsum("nyixjc,fcij->nfyx", cells, tiny_weights(seed)["filters"]).clip(0)


def expected(files, seed=0):
    """The probabilities of `register_tiny(seed=seed)` on each centre crop."""
    powers = np.exp(np.einsum("nfyx,kfyx->nk", feature_maps(files, seed), tiny_weights(seed)["head"]))
    return powers / powers.sum(axis=1, keepdims=True)


def tensor(name, values):
    made = triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
    return made.set_data_from_numpy(values)


def images(files, shape=(-1, 1)):
    return tensor("image", np.array(files, object).reshape(shape))


def output(name="probabilities", classes=0):
    return triton.InferRequestedOutput(name, class_count=classes)


def register_squat(registry):
    """A backbone for 8×4 pixels. Its features are the mean colour, and red above 100 is unfamiliar."""
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        squat (uint8[n, 4, 8, 3] pixels) => (float[n, 3] features, float[n, 1] unfamiliarity)
        <float[3, 1] red = {0.01, 0, 0}> {
            levels = Cast<to = 1>(pixels)
            features = ReduceMean<axes = [1, 2], keepdims = 0>(levels)
            unfamiliarity = MatMul(features, red)
        }""")
    steps = Preprocessing(resize=4, resize_width=8, crop=4, crop_width=8, mean=(0,) * 3, std=(1,) * 3)
    manifest = Manifest(network="onnx", preprocessing=steps, labels=(), origin=Origin(kind="file"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph, file := Path(folder, CLASSIFIER))
        registry.register("squat", manifest, {CLASSIFIER: file})


def foreign(
    takes="float[n, 3, 8, 8] data",
    before="planes = Identity(data)",
    after="fc = Identity(product)",
    gives="float[n, 3] fc",
):
    """A small classifier of someone else's, with a part to change at each end."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        foreign ({takes}) => ({gives}) {{
            {before}
            conv = Conv(planes, filters)
            maps = Relu(conv)
            pooled = GlobalAveragePool(maps)
            embedding = Flatten(pooled)
            product = MatMul(embedding, head)
            {after}
        }}""")
    random = np.random.default_rng(0)
    for name, shape in {"filters": (96, 3, 3, 3), "head": (96, 3)}.items():
        values = random.normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


FOREIGN = {
    "free": foreign(gives="float[n, 3] fc, float[n, 96] embedding"),
    "fixed": foreign(takes="float[1, 3, 8, 8] data", gives="float[1, 3] fc"),
    "any-size": foreign(takes="float[n, 3, h, w] data", gives="float[n, 3] fc, float[n, 96, y, x] maps"),
    # Its scores depend on the rest of its batch.
    "mixing": foreign(after="top = ReduceMax(product)\n fc = Sub(product, top)"),
    "dividing": foreign(after="top = ReduceMax<axes = [1]>(embedding)\n fc = Div(product, top)"),
    "named-image": foreign(
        takes="float16[n, 3, 8, 8] image",
        before="planes = Cast<to = 1>(image)",
        after="probabilities = Softmax(product)",
        gives="float[n, 3] probabilities",
    ),
    "named-pixels": foreign(
        takes="uint8[n, 8, 8, 3] pixels",
        before="levels = Cast<to = 1>(pixels)\n planes = Transpose<perm = [0, 3, 1, 2]>(levels)",
        after="fc = Identity(product)\n best = ArgMax<axis = 1, keepdims = 0>(product)",
        gives="float[n, 3] fc, int64[n] best",
    ),
}
