"""The pixels that a GPU gives the network, against those that Pillow gives it on a CPU."""

import io
import re

import numpy as np
import onnx
import pytest
from PIL import Image

from cnnreg import Classifier, Registry
from cnnreg.errors import CnnregError
from cnnreg.registry.manifest import CLASSIFIER, Manifest, Origin, Preprocessing
from cnnreg.service.inference.devices import choose_devices
from tests.support import encode

pytestmark = pytest.mark.gpu
SIDE = 96


@pytest.fixture(scope="module")
def pixels_on(tmp_path_factory):
    """Each file's centre crop or error, through a model whose features are its input."""
    if choose_devices("auto") == ["cpu"]:
        pytest.skip("there is no GPU")
    folder = tmp_path_factory.mktemp("echo")
    graph = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        echo (uint8[n, {SIDE}, {SIDE}, 3] pixels) => (float[n, 3] logits, float[n, {3 * SIDE**2}] features) {{
            levels = Cast<to = 1>(pixels)
            features = Flatten(levels)
            logits = ReduceMax<axes = [1, 2], keepdims = 0>(levels)
        }}""")
    onnx.save(graph, folder / CLASSIFIER)
    preprocessing = Preprocessing(resize=SIDE, crop=SIDE, mean=(0,) * 3, std=(1,) * 3)
    manifest = Manifest(
        network="onnx", preprocessing=preprocessing, labels=tuple("rgb"), origin=Origin(kind="file")
    )
    (registry := Registry(folder / "registry")).register("echo", manifest, {CLASSIFIER: folder / CLASSIFIER})
    options = {"registry": registry, "tta": "center", "features": True}
    with Classifier("echo", device="cpu", **options) as cpu, Classifier("echo", **options) as gpu:
        yield lambda device, files: [
            str(each) if isinstance(each, CnnregError) else each.features
            for each in {"cpu": cpu, "gpu": gpu}[device].scores(files)
        ]


def gaps(pixels_on, files):
    """Mean levels between the devices. It is infinite unless both read the file, or both say the same."""
    return np.array(
        [
            (0 if str(a) == str(b) else np.inf) if str in (type(a), type(b)) else np.abs(a - b).mean()
            for a, b in zip(pixels_on("cpu", files), pixels_on("gpu", files), strict=True)
        ]
    )


@pytest.mark.parametrize("pattern", ["formats/*/*.*", "imagenet/images/*"])
def test_real_files_look_the_same(pixels_on, shared_data, pattern):
    paths = sorted(shared_data.glob(pattern))
    found = gaps(pixels_on, [path.read_bytes() for path in paths])
    worst = {paths[place].name: round(float(found[place]), 2) for place in np.argsort(-found)[:4]}
    print(f"{len(paths)} files: a median gap of {np.median(found):.2f} levels, and at worst {worst}")
    assert found.max() < 1.5, worst


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_that_was_cut_and_closed_shows_nothing_of_an_earlier_one(pixels_on, mode, options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 100, (40, 40, 3), dtype=np.uint8))
    whole = encode(noise.resize((400, 400)).convert(mode), "JPEG", **options)
    cut = [whole[: int(share * len(whole))] + b"\xff\xd9" for share in np.linspace(0.1, 0.98, 30)]
    cut += [cut[9] + whole, cut[9][:-2] + whole, cut[9][:-2] + bytes(200) + b"\xff\xd9"]
    # At the edges of restart intervals and of scans, and inside a stuffed byte.
    edges = [found.start() for found in re.finditer(rb"\xff[\0\xd0-\xd7\xda]", whole)][-8:]
    cut += [whole[: edge + more] + b"\xff\xd9" for edge in edges for more in range(3)]
    assert Image.open(io.BytesIO(cut[0])).size == (400, 400)
    pixels_on("gpu", [encode(Image.new("RGB", (400, 400), "white"), "JPEG")] * 256)
    assert gaps(pixels_on, cut).round(1).tolist() == pytest.approx([0] * len(cut), abs=1.5)
