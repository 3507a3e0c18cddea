"""A version's preprocessing against its framework's own, and the outputs beside a softmax."""

import io
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from PIL import Image
from scipy.special import expit
from torchvision.transforms import functional as tv

from cnnreg import Classifier, Locator
from cnnreg.errors import UsageError
from cnnreg.images import probe
from cnnreg.registry.manifest import CLASSIFIER, Manifest, Origin
from cnnreg.service.inference import protocols
from cnnreg.service.inference.batches import ImageBatch
from cnnreg.service.inference.preprocessing import centre_input
from cnnreg.service.inference.voting import Voting, VotingModel
from tests.images.reference import ADOBE_RGB
from tests.support import TINY, encode, picture, register_tiny

RANDOM = np.random.default_rng(0)
NOISE = [
    Image.fromarray(RANDOM.integers(0, 256, (*size, 3), np.uint8))
    for size in RANDOM.integers(8, 120, (150, 2))
]


def register_echo(registry, name="echo", steps=TINY, labels=tuple("rgb"), **fields):
    """Its features are its input, its logits each channel's mean, and red is unfamiliar to it."""
    height, width = steps.crop_size
    logits = "float[n, 3] logits, " if labels else ""
    graph = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        echo (uint8[n, {height}, {width}, 3] pixels)
            => ({logits} float[n, {3 * height * width}] features, float[n, 1] unfamiliarity)
        <float middle = {{128}}, int64[1] red = {{0}}> {{
            levels = Cast<to = 1>(pixels)
            features = Flatten(levels)
            means = ReduceMean<axes = [1, 2], keepdims = 0>(levels)
            logits = Div(means, middle)
            unfamiliarity = Gather<axis = 1>(logits, red)
        }}""")
    manifest = Manifest(
        network="onnx", preprocessing=steps, labels=labels, origin=Origin(kind="file"), **fields
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph, path := Path(folder, CLASSIFIER))
        return registry.register(name, manifest, {CLASSIFIER: path})


def columns(engine, registry, versions, images, tta="center", vectors=("probabilities", "features")):
    models = [
        VotingModel(engine, each, registry.file, protocols.choose(tta, each.manifest)) for each in versions
    ]
    batch = ImageBatch.of([probe(encode(image)) for image in images])
    return engine.run(batch, Voting(models, batch.sizes, 3, vectors))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize(("mode", "fit"), [("center", "crop"), ("squash", "squash"), ("border", "pad")])
@pytest.mark.parametrize(
    ("size", "share"), [((32, 32), 0.875), ((32, 32), 0.95), ((24, 41), 0.9), ((41, 24), 1)]
)
def test_the_centre_is_timms(interpolation, mode, fit, size, share):
    factory = pytest.importorskip("timm.data.transforms_factory")
    theirs = factory.transforms_imagenet_eval(
        size, share, mode, interpolation=interpolation, mean=(0.2, 0.4, 1), normalize=False
    )
    (resize, resize_width), square = (int(side / share) for side in size), size[0] == size[1]
    steps = replace(
        TINY, resize=resize, crop=size[0], fit=fit, fill=(51, 102, 255), interpolation=interpolation
    )
    steps = steps if square else replace(steps, resize_width=resize_width, crop_width=size[1])
    steps = replace(steps, size_rounding="down" if square and fit == "crop" else "nearest")
    for image in NOISE:
        assert np.array_equal(centre_input(np.asarray(image), steps), theirs(image).permute(1, 2, 0))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("colours", ["srgb", "stored"])
@pytest.mark.parametrize("resize", [32, 37])
def test_a_files_centre_is_torchvisions_but_for_a_rare_rounding(interpolation, colours, resize):
    steps = replace(TINY, resize=resize, crop=28, interpolation=interpolation, colours=colours)
    ours = np.array([centre_input(encode(image), steps) for image in NOISE], int)
    resized = (tv.resize(image, resize, tv.InterpolationMode(interpolation)) for image in NOISE)
    gaps = np.abs(ours - [np.asarray(tv.center_crop(image, 28)) for image in resized])
    may_round = colours == "srgb" and interpolation in ("bicubic", "lanczos")
    assert gaps.max() <= 2 * may_round
    assert np.mean(gaps > 0) < 0.005


def test_the_centre_is_transformers():
    transforms = pytest.importorskip("transformers.image_transforms")
    steps = replace(TINY, resize=37, interpolation="bicubic", offset_rounding="down")
    for pixels in map(np.asarray, NOISE):
        size = transforms.get_resize_output_image_size(pixels, 37, default_to_square=False)
        theirs = transforms.center_crop(transforms.resize(pixels, size, Image.Resampling.BICUBIC), (32, 32))
        assert np.array_equal(centre_input(pixels, steps), theirs)


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("L", "JPEG"), ("RGBA", "PNG"), ("RGB", "WEBP")]
)
def test_colours_as_stored_are_pillows_even_from_a_large_file(mode, format):
    image = NOISE[0].resize((400, 300)).convert(mode)
    if mode == "RGBA":
        image.putalpha(60)
    file = encode(image, format, icc_profile=ADOBE_RGB)
    theirs = tv.center_crop(tv.resize(Image.open(io.BytesIO(file)).convert("RGB"), 40), 32)
    assert np.array_equal(centre_input(file, replace(TINY, colours="stored")), theirs)
    assert not np.array_equal(centre_input(file, TINY), theirs)


def test_a_wide_squash_keeps_the_detail_that_a_reduced_decode_would_lose():
    stripes = Image.fromarray(np.tile(np.uint8([0, 0, 255, 255]), (256, 64)))
    steps = replace(TINY, resize=16, crop=16, resize_width=128, crop_width=128, fit="squash")
    assert centre_input(encode(stripes, "JPEG", quality=95), steps).std() > 50


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_the_engine_gives_a_graph_the_centre_input(engine, registry, fit):
    steps = replace(TINY, resize=26, crop=24, resize_width=44, crop_width=41, fit=fit, fill=(1, 2, 3))
    version = register_echo(registry, steps=replace(steps, interpolation="bicubic"))
    seen = columns(engine, registry, [version], NOISE[:9])["features"]
    expected = [centre_input(encode(image), version.manifest.preprocessing).ravel() for image in NOISE[:9]]
    assert np.array_equal(seen, expected)
    assert protocols.suitable(version.manifest) == ["center", "ten-crop", "adaptive"]


def test_ten_crops_of_a_padded_image_put_it_in_each_corner(engine, registry):
    version = register_echo(registry, steps=replace(TINY, resize=32, fit="pad"))
    (mean,) = columns(engine, registry, [version], [Image.new("RGB", (64, 32), (10, 10, 10))], "ten-crop")[
        "features"
    ]
    assert mean.reshape(32, 96) == pytest.approx(np.repeat([4, 6, 6, 4], 8 * 96).reshape(32, 96), abs=1e-3)


def test_whole_images_are_squashed_for_a_version_that_squashes(engine, registry, tolerance):
    register_tiny(registry, "squashing", preprocessing=replace(TINY, fit="squash", interpolation="bicubic"))
    register_tiny(registry)

    def dense(name, image):
        (scores,) = Classifier(name, registry=registry, engine=engine, tta="dense").scores([encode(image)])
        return scores.probabilities

    squashed = picture(200, 50).resize((40, 40), Image.Resampling.BICUBIC)
    assert dense("squashing", picture(200, 50)) == pytest.approx(dense("tiny", squashed), abs=tolerance)


def test_locating_sees_the_squashed_image_and_keeps_independent_scores(device, registry, tolerance):
    register_tiny(registry, preprocessing=replace(TINY, fit="squash"), activation="sigmoid")
    image = picture(300, 100)
    with Locator("tiny", registry=registry, device=device, scales=[64]) as locator:
        wide, square = locator.locate([image, image.resize((64, 64), Image.Resampling.BILINEAR)])
    assert wide.boxes[0].probability == pytest.approx(square.boxes[0].probability, abs=tolerance)
    assert wide.boxes[0].box == pytest.approx(
        np.multiply(square.boxes[0].box, [300 / 64, 100 / 64] * 2), abs=0.5
    )
    assert sum(each.probability for each in wide.boxes) > 1.5


def test_independent_scores_are_not_rescaled(engine, registry, tolerance):
    version = register_echo(registry, activation="sigmoid")
    found = columns(engine, registry, [version], [Image.new("RGB", (50, 40), (64, 255, 128))], "ten-crop")
    assert found["probabilities"][0] == pytest.approx(expit([0.5, 255 / 128, 1]), abs=tolerance)
    assert found["classes"].tolist() == [[1, 2, 0]]


def test_unfamiliarity_is_the_mean_over_the_views_that_ran(engine, registry):
    version, plain = register_echo(registry), register_tiny(registry, labels=tuple("rgb"))
    red_middle, red = Image.new("RGB", (160, 40)), Image.new("RGB", (160, 40), (140, 0, 0))
    red_middle.paste("red", (50, 0, 110, 40))

    def unfamiliar(versions, tta):
        return columns(engine, registry, versions, [red_middle, red], tta, ()).get("unfamiliar")

    assert unfamiliar([version], "center").tolist() == [True, True]
    assert unfamiliar([version], "ten-crop").tolist() == [False, True]
    assert unfamiliar([plain, version], "ten-crop").tolist() == [False, True]
    assert unfamiliar([plain], "center") is None


def test_a_backbone_gives_features_and_no_classes(engine, registry):
    version = register_echo(registry, labels=())
    found = columns(engine, registry, [version], NOISE[:2], vectors=["features"])
    assert (found["features"].shape, found["classes"].shape) == ((2, 3 * 32 * 32), (2, 0))
    with pytest.raises(UsageError, match="a backbone has no classes"):
        protocols.choose("adaptive", version.manifest)
