"""The hub's own models, imported with no options, against their frameworks on real photos."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from itertools import batched, chain
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from PIL import ExifTags, Image

from cnnreg import Client, Registry
from tests import fake_gpu
from tests.fake_gpu.null_build import build
from tests.open_inference.support import images, output
from tests.serving import Server
from tests.support import ROOT, cnnreg

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

CNNS = ["timm/mobilenetv3_small_100.lamb_in1k", "timm/resnet18.a1_in1k", "microsoft/resnet-50"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("hub-models"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=[*CNNS, "google/vit-base-patch16-224"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def version(model, folder):
    return Registry(folder).resolve(cnnreg("import", f"hf://{model}", "--registry", folder).stdout.strip())


def own_pipeline(model):
    """From a Pillow image to logits, as the model's card has it."""
    if model.startswith("timm/"):
        import timm

        network = timm.create_model(f"hf-hub:{model}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return lambda image: network(transform(image)[None])
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained(model).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    return lambda image: network(**processor(image, return_tensors="pt")).logits


def is_plain(path, resize):
    """Whether it has no colour profile or rotation, and is too small to be decoded at reduced size."""
    with Image.open(path) as image:
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return upright and not image.info.get("icc_profile") and min(image.size) < 4 * resize


def test_the_repository_is_on_record(model, version):
    manifest = version.manifest
    assert manifest.origin.source == f"hf://{model}@{manifest.details['import']['commit']}"
    assert (manifest.origin.licence, manifest.labels[281]) == ("apache-2.0", "tabby")
    assert (manifest.score_grid is not None) == (model in CNNS)


@pytest.mark.null_cuda
@pytest.mark.skipif(
    not (find_spec("cupy") and shutil.which("cc")), reason="needs Linux x86-64 and a C compiler"
)
def test_a_gpu_leaves_no_work_to_the_cpu(version, folder, tmp_path):
    build(tmp_path)
    environment = fake_gpu.environment("null", NULL_CUDA=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    command = [sys.executable, Path(__file__).with_name("placement.py"), folder, str(version)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_both_interfaces_give_the_frameworks_probabilities(model, version, folder, shared_data):
    files = sorted((shared_data / "imagenet" / "images").iterdir())
    photos = [path for path in files if is_plain(path, version.manifest.preprocessing.resize)]
    assert len(photos) > 300
    with Server(folder) as server, Client(server.address) as client:
        client.classify(version.name, photos[:1])
        with triton.InferenceServerClient(server.address) as other:
            files = images([path.read_bytes() for path in photos[:4]])
            first = other.infer(version.name, [files], outputs=[output()]).as_numpy("probabilities")
        found = np.zeros((len(photos), 1000))
        calls = (client.classify(version.name, some, top=1000) for some in batched(photos, 16, strict=False))
        for row, record in enumerate(chain.from_iterable(calls)):
            found[row, [each.index for each in record.top]] = [each.probability for each in record.top]
    np.testing.assert_allclose(first, found[:4], atol=1e-4)

    pipeline = own_pipeline(model)
    with torch.no_grad():
        expected = (
            torch.cat([pipeline(Image.open(path).convert("RGB")) for path in photos]).softmax(1).numpy()
        )
    worst = np.abs(found - expected).max()
    print(f"{model}: within {worst:.1e} on {len(photos)} photos")
    assert worst < 0.005
