"""Each protocol against a plain implementation in torch and torchvision."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d, conv2d
from torchvision.transforms import functional as tv

from cnnreg import Classifier, Registry
from cnnreg.errors import ConflictError, UsageError
from cnnreg.images import Picture
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, OFFSET, Manifest, Origin, Preprocessing
from cnnreg.service.inference import protocols, views
from tests.support import LABELS, encode, picture, register_tiny, tiny_graph, tiny_weights

WEIGHTS = tiny_weights()
SHAPES = [(400, 300), (300, 400), (300, 300), (450, 300)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The tiny network behind a 7×7 average pool, so that it takes 224 pixels as the papers' networks do."""
    folder = tmp_path_factory.mktemp("wide")
    model = tiny_graph(WEIGHTS, convolutional=True)
    place, conv = next((place, node) for place, node in enumerate(model.graph.node) if node.op_type == "Conv")
    conv.input[0] = "pooled"
    pool = onnx.helper.make_node("AveragePool", ["planes"], ["pooled"], kernel_shape=[7, 7], strides=[7, 7])
    model.graph.node.insert(place, pool)
    files = {name: folder / name for name in (CLASSIFIER, CONVOLUTIONAL, OFFSET)}
    for name, path in files.items():
        model.doc_string = name
        onnx.save(model, path)
    manifest = Manifest(
        network="onnx",
        preprocessing=Preprocessing(resize=256, crop=224, mean=(0.5,) * 3, std=(0.5,) * 3),
        labels=LABELS,
        scales=(224, 256, 384),
        origin=Origin(kind="file"),
    )
    registry = Registry(folder / "registry")
    registry.register("wide", manifest, files)
    return registry


def score_map(image):
    pixels = avg_pool2d(tv.to_tensor(image) * 2 - 1, 7)
    return conv2d(
        conv2d(pixels, torch.tensor(WEIGHTS["filters"]), stride=4).relu(), torch.tensor(WEIGHTS["head"])
    )


def mean_softmax(images):
    return torch.stack([score_map(image).mean((1, 2)).softmax(0) for image in images]).mean(0)


def mirrored(images):
    return [*images, *map(tv.hflip, images)]


def center(image):
    return mean_softmax([tv.center_crop(tv.resize(image, 256), 224)])


def ten_crop(image):
    return mean_softmax(tv.ten_crop(tv.resize(image, 256), 224))


def dense(image, scales=(256,)):
    return mean_softmax(mirrored([tv.resize(image, scale) for scale in scales]))


def vgg_150(image):
    crops = []
    for scaled in mirrored([tv.resize(image, scale) for scale in (256, 384, 512)]):
        tops, lefts = (np.linspace(0, side - 224, 5).round() for side in (scaled.height, scaled.width))
        crops += [tv.crop(scaled, top, left, 224, 224) for top in tops for left in lefts]
    return mean_softmax(crops)


def googlenet_144(image):
    crops = []
    for scaled in mirrored([tv.resize(image, scale) for scale in (256, 288, 320, 352)]):
        side = min(scaled.size)
        first, last = scaled.crop((0, 0, side, side)), tv.five_crop(scaled, side)[3]
        for square in (first, tv.center_crop(scaled, side), last):
            crops += [*tv.five_crop(square, 224), tv.resize(square, 224)]
    return mean_softmax(crops)


def overfeat(image):
    vectors = []
    for short, long in [(245, 245), (281, 317), (317, 389), (389, 461), (425, 497), (461, 569)]:
        height, width = (short, long) if image.width >= image.height else (long, short)
        zoom = max(height / image.height, width / image.width) + 1e-9
        covering = tv.resize(image, (int(image.height * zoom), int(image.width * zoom)))
        for view in mirrored([covering]):
            vectors.append(score_map(tv.center_crop(view, (height, width))).softmax(0).amax((1, 2)))
    return torch.stack(vectors).mean(0)


def scores(engine, registry, model, image, **options):
    (outcome,) = Classifier(model, registry=registry, engine=engine, **options).scores([encode(image)])
    return outcome


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("name", "count", "reference", "slack"),
    [
        ("center", 1, center, 0),
        ("ten-crop", 10, ten_crop, 0),
        ("dense", 2, dense, 0),
        ("multi-scale", 6, lambda image: dense(image, (224, 256, 384)), 0),
        ("vgg-150", 150, vgg_150, 0),
        ("vgg-fused", 156, lambda image: (vgg_150(image) + dense(image, (256, 384, 512))) / 2, 0),
        # We shrink its squares from the original in one step, and the paper in two.
        ("googlenet-144", 144, googlenet_144, 1e-3),
        ("overfeat", 12, overfeat, 0),
    ],
)
def test_a_protocol_matches_its_paper(engine, wide, tolerance, name, count, reference, slack, shape):
    image = picture(*shape, seed=3)
    outcome = scores(engine, wide, "wide", image, tta=name)
    assert outcome.views == count
    assert outcome.probabilities == pytest.approx(reference(image).numpy(), abs=tolerance + slack)


def test_an_unusual_aspect_is_stretched_to_the_nearest_usual_one(engine, wide, tolerance):
    image = picture(411, 300)
    expected = mean_softmax(mirrored([tv.resize(image, (300, 400)), tv.resize(image, (240, 320))]))
    outcome = scores(engine, wide, "wide", image, tta="multi-scale", scales=[300, 240])
    assert outcome.probabilities == pytest.approx(expected.numpy(), abs=tolerance)


def test_a_panorama_is_tiled_and_its_logits_averaged(engine, wide, tolerance):
    image = picture(1350, 300)
    votes = []
    for whole in mirrored([tv.resize(image, (256, 3 * 384))]):
        tiles = [score_map(tv.crop(whole, 0, left, 256, 384)) for left in (0, 384, 768)]
        votes.append(torch.cat(tiles, 2).mean((1, 2)).softmax(0))
    outcome = scores(engine, wide, "wide", image, tta="dense")
    assert outcome.views == 6
    assert outcome.probabilities == pytest.approx(torch.stack(votes).mean(0).numpy(), abs=tolerance)


def test_adaptive_adds_views_only_while_the_top_two_are_close(engine, wide, tolerance):
    counts = set()
    for seed in range(40):
        image = picture(400, 300, seed)
        crops = tv.ten_crop(tv.resize(image, 256), 224)
        crops = [crops[place] for place in (4, 9, 0, 7, 1, 8, 5, 2, 6, 3)]
        for count in (1, 2, 4, 6, 10):
            expected = mean_softmax(crops[:count])
            first, second = expected.topk(2).values
            if first - second > 0.6 * (10 - count) / (9 * math.sqrt(count)):
                break
        outcome = scores(engine, wide, "wide", image, tta="adaptive")
        assert outcome.probabilities == pytest.approx(
            mean_softmax(crops[: outcome.views]).numpy(), abs=tolerance
        )
        assert outcome.views == count or tolerance > 1e-3
        counts.add(count)
    assert counts == {1, 2, 4, 6, 10}


def tuned(registry, name, threshold, model="wide"):
    return [replace(registry.resolve(model), thresholds={name: threshold})]


@pytest.mark.parametrize("name", ["dense", "multi-scale", "vgg-150", "vgg-fused", "googlenet-144"])
def test_a_protocol_that_never_stops_early_gives_the_full_answer(engine, wide, tolerance, name):
    image, adaptive = picture(1350, 300, seed=3), f"adaptive-{name}"
    full = scores(engine, wide, "wide", image, tta=name)
    found = scores(engine, wide, tuned(wide, adaptive, 1e9), image, tta=adaptive)
    assert found.views == full.views
    assert found.probabilities == pytest.approx(full.probabilities, abs=tolerance)


def test_scales_take_turns_until_the_lead_is_clear(engine, wide, tolerance):
    counts, model = set(), tuned(wide, "adaptive-multi-scale", 0.3)
    for seed in range(30):
        image = picture(400, 300, seed)
        small, own, large = (mirrored([tv.resize(image, scale)]) for scale in (224, 256, 384))
        order = [own[0], large[1], small[1], large[0], small[0], own[1]]
        for count in range(1, 7):
            first, second = mean_softmax(order[:count]).topk(2).values
            if first - second > 0.3 * (6 - count) / (5 * math.sqrt(count)):
                break
        outcome = scores(engine, wide, model, image, tta="adaptive-multi-scale")
        assert outcome.probabilities == pytest.approx(
            mean_softmax(order[: outcome.views]).numpy(), abs=tolerance
        )
        assert outcome.views == count or tolerance > 1e-3
        counts.add(count)
    assert len(counts) >= 4


def test_a_scale_is_resized_only_when_it_is_reached(wide, monkeypatch):
    sizes, resized = [], Picture.resized
    monkeypatch.setattr(Picture, "resized", lambda *given: sizes.append(given[2]) or resized(*given))
    for threshold, expected in [(0, [256]), (1e9, [256, 384, 224])]:
        model = tuned(wide, "adaptive-multi-scale", threshold)
        with Classifier(model, registry=wide, device="cpu", tta="adaptive-multi-scale") as classifier:
            sizes.clear()
            list(classifier.scores([encode(picture(400, 300))]))
        assert sizes == expected


@pytest.mark.parametrize("name", ["adaptive-vgg-150", "adaptive-googlenet-144"])
def test_the_first_few_crops_stand_for_all(wide, name):
    (each,) = protocols.choose(name, wide.resolve("wide").manifest).passes
    table = each.views(np.array([(300, 400)]))[0]
    middles = (table[:8, views.CORNER] + 112) / table[:8, views.CANVAS]
    assert set(table[:8, views.CANVAS_HEIGHT]) == set(table[:, views.CANVAS_HEIGHT])
    assert 3 <= table[:8, views.MIRROR].sum() <= 5
    assert middles.mean(axis=0) == pytest.approx([0.5, 0.5], abs=0.05)
    assert middles.std(axis=0).min() > 0.08


def register_confident(registry, name, seed, extra_layers):
    weights = tiny_weights(seed)
    graph = tiny_graph(
        {**weights, "head": 4 * weights["head"], "same": np.eye(8, dtype="f4")[..., None, None]}, False
    )
    place, relu = next((place, node) for place, node in enumerate(graph.graph.node) if node.op_type == "Relu")
    for layer in range(extra_layers):
        graph.graph.node.insert(
            place + layer, onnx.helper.make_node("Conv", [relu.input[0], "same"], [f"x{layer}"])
        )
        relu.input[0] = f"x{layer}"
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph, path := Path(folder, CLASSIFIER))
        registry.register(name, register_tiny(registry, convolutional=False).manifest, {CLASSIFIER: path})


def test_an_adaptive_ensemble_asks_its_cheapest_member_first(engine, registry, tolerance):
    register_confident(registry, "costly", seed=1, extra_layers=2)
    register_confident(registry, "cheap", seed=2, extra_layers=0)
    photos = [encode(picture(seed=seed)) for seed in range(100)]

    def run(model, tta):
        outcomes = list(Classifier(model, registry=registry, engine=engine, tta=tta).scores(photos))
        return np.array([each.views for each in outcomes]), np.array(
            [each.probabilities for each in outcomes]
        )

    counts, found = run("costly+cheap", "adaptive")
    assert found.sum(axis=1) == pytest.approx(1, abs=tolerance)
    for count, model, tta in [
        (1, "cheap", "center"),
        (2, "cheap+costly", "center"),
        (20, "cheap+costly", "ten-crop"),
    ]:
        assert count in counts
        assert found[counts == count] == pytest.approx(run(model, tta)[1][counts == count], abs=tolerance)


@pytest.mark.parametrize("name", protocols.PROTOCOLS)
@pytest.mark.parametrize("shape", [(1, 1), (400, 20), (1, 20)])
def test_thumbnails_and_panoramas_work_with_every_protocol(engine, wide, tolerance, name, shape):
    flat = picture(1, 1).resize(shape)
    outcome = scores(engine, wide, "wide", flat, tta=name)
    assert outcome.probabilities == pytest.approx(center(picture(1, 1)).numpy(), abs=tolerance)


@given(st.integers(1, 5000), st.floats(1, 64), st.booleans(), st.sampled_from(list(protocols.PROTOCOLS)))
def test_views_lie_on_their_canvas_and_have_a_planned_size(wide, short, aspect, tall, name):
    protocol = protocols.choose(name, wide.resolve("wide").manifest)
    sides = (short, int(short * aspect))
    for each in protocol.passes:
        table = views.split_tiles(each.views(np.array([sides[::-1] if tall else sides]))[0])
        assert set(map(tuple, table[:, views.SIZE].tolist())) <= each.input_sizes()
        assert (table[:, views.CORNER] >= 0).all()
        assert (table[:, views.CORNER] + table[:, views.SIZE] <= table[:, views.CANVAS]).all()


def test_an_ensemble_averages_its_members_and_defaults_to_center(engine, registry, tolerance):
    register_tiny(registry, "one", 1, default_protocol="adaptive")
    register_tiny(registry, "two", 2, default_protocol="adaptive")
    for tta in (None, "multi-scale"):
        alone = [scores(engine, registry, name, picture(), tta=tta or "center") for name in ("one", "two")]
        together = scores(engine, registry, "one+two", picture(), tta=tta)
        assert together.views == 2 * alone[0].views
        mean = np.mean([each.probabilities for each in alone], axis=0)
        assert together.probabilities == pytest.approx(mean, abs=tolerance)


def test_adaptive_is_no_default_where_all_probabilities_matter(engine, registry):
    register_tiny(registry, default_protocol="adaptive")
    assert Classifier("tiny", registry=registry, engine=engine).tta == "adaptive"
    assert Classifier("tiny", registry=registry, engine=engine, all_probabilities=True).tta == "center"


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("tiny", {"tta": "tencrop"}, UsageError, "the protocols are center, ten-crop, dense"),
        ("tiny", {"tta": "vgg-150"}, UsageError, "about 224 pixels, not 32"),
        ("tiny", {"tta": "overfeat"}, UsageError, "offset pooling"),
        ("fixed", {"tta": "dense"}, UsageError, "fully-convolutional.*takes center, ten-crop, adaptive$"),
        ("tiny", {"tta": "center", "scales": [40]}, UsageError, "only dense and multi-scale"),
        ("tiny", {"tta": "dense", "scales": [31]}, UsageError, "takes 32 to 1024"),
        ("tiny", {"tta": "dense", "scales": [1025]}, UsageError, "takes 32 to 1024"),
        ("tiny", {"tta": "dense", "scales": range(32, 41)}, UsageError, "the limit is 8"),
        ("tiny+other", {}, ConflictError, "different labels"),
        ("+".join(["tiny"] * 9), {}, UsageError, "the limit is 8"),
    ],
)
def test_a_choice_that_does_not_suit_says_why(engine, registry, model, options, error, message):
    register_tiny(registry)
    register_tiny(registry, "fixed", convolutional=False)
    register_tiny(registry, "other", labels=("yes", "no"))
    with pytest.raises(error, match=message):
        Classifier(model, registry=registry, engine=engine, **options)
