"""What tests of every part share: the command line, small pictures and a small model."""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Grid, Manifest, Origin, Preprocessing

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
CNNREG = [sys.executable, "-m", "cnnreg"]
LABELS = ("ant", "bee", "cat", "dog", "eel", "fox", "gnu")
TINY = Preprocessing(resize=40, crop=32, mean=(0.5,) * 3, std=(0.5,) * 3)


def cnnreg(*arguments, expect=0, **settings):
    """Run the real program, and check its exit code and that it showed no traceback."""
    done = subprocess.run([*CNNREG, *map(str, arguments)], capture_output=True, text=True, **settings)
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def picture(width=64, height=48, seed=0):
    """Smooth random colours, so that every crop of it differs."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def tiny_weights(seed=0, classes=7):
    """Of a two-layer network: 8 filters of 4×4 at stride 4, ReLU, then a head of 8×8 cells."""
    random = np.random.default_rng(seed)
    return {
        "filters": random.normal(0, 0.2, (8, 3, 4, 4)).astype(np.float32),
        "head": random.normal(0, 0.15, (classes, 8, 8, 8)).astype(np.float32),
    }


def tiny_graph(weights, convolutional):
    side = ("h", "w") if convolutional else (32, 32)
    score_map = ", float[n, classes, y, x] score_map" if convolutional else ""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        tiny (uint8[n, {side[0]}, {side[1]}, 3] pixels)
            => (float[n, classes] logits, float[n, 8] features {score_map})
        <float middle = {{127.5}}> {{
            levels = Cast<to = 1>(pixels)
            centred = Sub(levels, middle)
            scaled = Div(centred, middle)
            planes = Transpose<perm = [0, 3, 1, 2]>(scaled)
            filtered = Conv<strides = [4, 4]>(planes, filters)
            maps = Relu(filtered)
            score_map = Conv(maps, head)
            features = ReduceMean<axes = [2, 3], keepdims = 0>(maps)
            logits = ReduceMean<axes = [2, 3], keepdims = 0>(score_map)
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def run_half_precision(graph, pixels):
    """The outputs of a graph's form for a GPU, on pixels normalised as its metadata says."""
    import onnxruntime

    from cnnreg.service.inference.prepared import NORMALIZATION, SOFTMAX
    from cnnreg.service.inference.rewriting.half import to_half_precision

    session = onnxruntime.InferenceSession(to_half_precision(graph), providers=["CPUExecutionProvider"])
    gain, bias = json.loads(session.get_modelmeta().custom_metadata_map[NORMALIZATION])
    return session.run(
        [each.name for each in session.get_outputs() if each.name != SOFTMAX],
        {session.get_inputs()[0].name: (pixels * np.array(gain) + bias).astype(np.float16)},
    )


def register_broken(registry, name="broken"):
    """The tiny model with a NaN among its weights."""
    weights = tiny_weights()
    weights["head"][2] = np.nan
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(tiny_graph(weights, False), graph := Path(folder, CLASSIFIER))
        return registry.register(name, register_tiny(registry, "sound").manifest, {CLASSIFIER: graph})


def register_tiny(registry, name="tiny", seed=0, labels=LABELS, kind="file", convolutional=True, **fields):
    """Register a real model that takes 32-pixel crops and runs in microseconds."""
    weights = tiny_weights(seed, len(labels))
    manifest = Manifest(
        network="onnx",
        labels=labels,
        scales=(32, 40, 48) if convolutional else (),
        score_grid=Grid(stride=4, centre=15.5) if convolutional else None,
        origin=Origin(kind=kind),
        **{"preprocessing": TINY} | fields,
    )
    with tempfile.TemporaryDirectory() as folder:
        files = {file: Path(folder, file) for file in (CLASSIFIER, CONVOLUTIONAL)[: 1 + convolutional]}
        for file, path in files.items():
            onnx.save(tiny_graph(weights, file == CONVOLUTIONAL), path)
        return registry.register(name, manifest, files)
