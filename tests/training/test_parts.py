"""Recipes, augmentation, preprocessing and the loop, each against a plain reference."""

import copy
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision import transforms

from cnnreg.converters.catalogue import CATALOGUE, lookup
from cnnreg.converters.networks import Network, build
from cnnreg.converters.networks.preprocessing import Normalize, normalize_contrast
from cnnreg.converters.training import crops, examples, weights
from cnnreg.converters.training.augmentation import augment, shift
from cnnreg.converters.training.checkpoints import Checkpoints, Identity
from cnnreg.converters.training.examples import Examples
from cnnreg.converters.training.feeds import Feed, as_images, random_views
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.recipes import Recipe, from_scratch
from cnnreg.converters.training.statistics import fit_preprocessing
from cnnreg.converters.training.world import World, join
from cnnreg.datasets import Sample
from cnnreg.errors import UnavailableError, UsageError
from cnnreg.registry.manifest import Preprocessing
from cnnreg.service.inference import devices
from tests.support import encode, picture

PLAIN = Recipe(epochs=1, batch_size=8, rate=0.1)
CPU = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def feed(inputs, classes):
    return Feed(classes, lambda chunks, _: (inputs[chunk] for chunk in chunks))


def test_every_network_has_a_valid_recipe():
    for entry in CATALOGUE.values():
        assert from_scratch(entry).overridden({}) == from_scratch(entry)


def test_resnets_schedule_is_the_papers():
    recipe = from_scratch(lookup("resnet110-cifar"))
    rates = [recipe.rate_at(step / 64_000) for step in (0, 1000, 31_999, 32_000, 48_000)]
    assert rates == pytest.approx([0.01, 0.1, 0.1, 0.01, 0.001])


def test_overrides():
    recipe = PLAIN.overridden({"milestones": "0.3, 0.6", "mirror": "true", "batch-size": 2, "dropout": "0.1"})
    assert (recipe.milestones, recipe.mirror, recipe.dropout, recipe.rate) == ((0.3, 0.6), True, 0.1, 0.025)
    assert recipe.overridden({"dropout": "none", "batch_size": 1, "rate": "1e-3"}).rate == 0.001
    for field, value in [("speed", "1"), ("epochs", "0"), ("rate", "nan"), ("schedule", "fast")]:
        with pytest.raises(UsageError, match=field):
            PLAIN.overridden({field: value})


@pytest.mark.parametrize("size", [(301, 200), (200, 333)])
def test_the_centre_crop_is_torchvisions(size, tmp_path):
    image = picture(*size)
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(image))
    image.save(tmp_path / "image.png")
    found, _ = examples.survey(
        [Sample(str(tmp_path / "image.png"), "")], [0], lookup("resnet18").preprocessing, True
    )
    np.testing.assert_array_equal(found.held[0], expected)


@pytest.mark.parametrize(
    ("crop", "fields", "narrowest", "widest"),
    [
        (crops.random_crop, {"sides": (256, 512)}, 224 / 512, 224 / 256),
        (crops.area_crop, {"min_area": 0.25}, 0.43, 1),
    ],
)
def test_random_crops_cover_their_range_of_scales(crop, fields, narrowest, widest):
    ramp = encode(Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1))))
    recipe, random = PLAIN.overridden(fields), np.random.default_rng(0)
    views = [crop(ramp, lookup("vgg16").preprocessing, recipe, random) for _ in range(60)]
    assert {view.shape for view in views} == {(224, 224, 3)}
    widths = [np.ptp(view) / 255 for view in views]
    assert narrowest - 0.01 < min(widths) < narrowest + 0.1
    assert widest - 0.1 < max(widths) < widest + 0.01


@pytest.mark.parametrize("crop", [crops.random_crop, crops.area_crop])
@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_random_crops_fit_the_image_as_the_version_does(crop, fit):
    """The image is four times as wide as high, and grows brighter to the right."""
    ramp = encode(Image.fromarray(np.tile(np.arange(56, 256, dtype=np.uint8), (50, 1))))
    steps = Preprocessing(resize=24, crop=24, resize_width=32, crop_width=32, mean=(0,), std=(1,), fit=fit)
    recipe, random = PLAIN.overridden({"min_area": 0.9}), np.random.default_rng(0)
    for view in (crop(ramp, steps, recipe, random) for _ in range(10)):
        assert view.shape == (24, 32, 3)
        assert (np.ptp(view[12]) > 110) == (fit != "crop")
        assert (view[0].max() == 0) == (fit == "pad")


class _Uploads(TorchDispatchMode):
    """Records, for each tensor that goes to the device, whether the CPU would wait for it."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result, options = operator(*arguments, **(options or {})), options or {}
        if any(
            isinstance(each, torch.Tensor) and each.is_cpu and each.ndim for each in tree_leaves(arguments)
        ):
            self.waits += [not options.get("non_blocking")] * getattr(result, "is_meta", False)
        return result


def test_a_chunk_reaches_the_device_without_waiting_for_it():
    shape = Preprocessing(resize=8, crop=8, mean=(0,) * 3, std=(1,) * 3)
    held = Examples([None] * 4, np.arange(4), None, shape, np.zeros((4, 8, 8, 3), np.uint8))
    recipe = PLAIN.overridden({"shift": 1, "mirror": True, "distortion": 0.1, "colour_noise": 0.1})
    views = random_views(held, recipe, 0, torch.device("meta"))
    with _Uploads() as uploads:
        next(views.inputs([np.arange(4)], 1))
    assert uploads.waits == [False] * 3  # the pixels, and two constants of the augmentation
    assert views.classes.is_cpu  # indexing them on the device would wait for the positions


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_an_epoch_waits_for_a_gpu_far_less_often_than_it_has_chunks(recwarn):
    device, inputs, classes = (
        torch.device("cuda", 0),
        torch.randn(256, 4, device="cuda"),
        torch.arange(256) % 2,
    )
    chunks = Feed(classes, lambda chunks, _: (inputs[: len(chunk)] for chunk in chunks))
    trainer = Trainer(nn.Linear(4, 2), PLAIN.overridden({"batch_size": 128, "chunk": 2}), 0, World(device))
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        trainer.fit(chunks, chunks, print)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("synchroniz" in str(each.message) for each in recwarn) < 32


def test_shifts_reach_every_offset():
    images = torch.zeros(400, 3, 9, 9)
    images[:, :, 4, 4] = 1
    places = {divmod(int(image[0].argmax()), 9) for image in shift(images, 2)}
    assert places == {(y, x) for y in range(2, 7) for x in range(2, 7)}


def test_half_of_the_images_are_mirrored():
    images = torch.rand(200, 3, 4, 4)
    changed = augment(images, PLAIN.overridden({"mirror": True}))
    mirrored = (changed == images.flip(3)).flatten(1).all(1)
    assert 70 < mirrored.sum() < 130
    assert torch.equal(changed[~mirrored], images[~mirrored])


def test_colour_noise_follows_imagenets_principal_components():
    noise = augment(torch.zeros(20_000, 3, 1, 1), PLAIN.overridden({"colour_noise": 0.1})).flatten(1)
    variances, axes = torch.linalg.eigh(noise.T.double().cov())
    assert variances.sqrt().tolist() == pytest.approx([0.00045, 0.00188, 0.02175], rel=0.03)
    assert axes[:, 2].abs().tolist() == pytest.approx([0.5675, 0.5808, 0.5836], abs=0.01)


def test_fitted_preprocessing():
    pixels = np.stack([np.asarray(picture(6, 6, seed)) for seed in range(400)])
    shape = Preprocessing(resize=6, crop=6, mean=(0,) * 3, std=(1,) * 3)
    examples, images = Examples([None] * 400, None, None, shape, pixels), as_images(pixels)

    std, mean = torch.std_mean(fit_preprocessing(examples, PLAIN)(images), (0, 2, 3))
    assert [*mean.tolist(), *std.tolist()] == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-3)

    centred = fit_preprocessing(examples, PLAIN.overridden({"input": "mean-image", "levels": True}))(images)
    np.testing.assert_allclose(centred.permute(0, 2, 3, 1), pixels - pixels.mean(0), atol=1e-3)

    whitened = fit_preprocessing(examples, PLAIN.overridden({"input": "whitened"}))(images).flatten(1)
    covariance = np.cov(normalize_contrast(images).T, bias=True)
    expected = covariance @ np.linalg.inv((400 * covariance + 108 * np.eye(108)) / 508)
    np.testing.assert_allclose(np.cov(whitened.T, bias=True), expected, atol=1e-3)


def test_constraints_scale_back_only_what_is_too_large():
    layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Linear(4, 2))
    with torch.no_grad():
        for layer in layers:
            layer.weight[0], layer.weight[1] = 5, 0.01
    zfnet, maxout = layers, copy.deepcopy(layers)
    weights.constrain(zfnet, from_scratch(lookup("zfnet")))
    assert zfnet[0].weight[:, 0, 0, 0].tolist() == pytest.approx([0.1, 0.01])
    assert zfnet[1].weight[0, 0] == 5
    weights.constrain(maxout, from_scratch(lookup("maxout-mnist")))
    norms = torch.cat([layer.weight.flatten(1).norm(dim=1) for layer in maxout])
    assert norms.tolist() == pytest.approx([0.9, 0.03, 1.9365, 0.02])


def test_a_grown_vgg_starts_with_the_first_layers_of_vgg_a():
    with torch.device("meta"):
        shallow, deeper = build("vgg11", 2), build("vgg16", 2)
    for network in (shallow, deeper):  # with narrow heads, as half a gigabyte each would be slow
        network.classifier = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 2))
        network.features.to_empty(device="cpu")
        weights.initialise(network, PLAIN)
    weights.grow_vgg(deeper, shallow)
    images = torch.rand(1, 3, 16, 16)
    torch.testing.assert_close(deeper.features[:14](images), shallow.features[:10](images))
    assert torch.equal(deeper.classifier[1].weight, shallow.classifier[1].weight)
    assert not torch.equal(deeper.classifier[2].weight, shallow.classifier[2].weight)


def test_the_loop_is_plain_sgd_with_auxiliary_losses():
    stages = {"conv": nn.Conv2d(3, 4, 2), "flatten": nn.Flatten(), "fc": nn.Linear(4, 3)}
    network = Network(stages, {"aux": ("flatten", nn.Sequential(nn.Linear(4, 3)))})
    network.preprocess = Normalize((0,) * 3, (1,) * 3)
    reference, images, classes = copy.deepcopy(network), torch.randn(8, 3, 2, 2), torch.arange(8) % 3
    fields = {"epochs": 4, "chunk": 3, "milestones": "0.5", "weight_decay": 0.01, "conv_rate": 0.5}
    trainer = Trainer(
        network,
        PLAIN.overridden({**fields, "auxiliary_weight": 0.3, "max_gradient": 0.5, "balance": False}),
        0,
        CPU,
    )
    trainer.fit(feed(images, classes), feed(images, classes), print)

    groups = [
        {"params": reference.conv.parameters(), "lr": 0.05},
        {"params": [*reference.fc.parameters(), *reference.aux.parameters()]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01)
    schedule, loss = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]), nn.CrossEntropyLoss()
    for _ in range(4):
        optimizer.zero_grad()
        features = reference.conv(images).flatten(1)
        (loss(reference.fc(features), classes) + 0.3 * loss(reference.aux(features), classes)).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
    assert trainer.kept.val_loss == pytest.approx(loss(reference(images), classes).item())


def test_the_best_epoch_is_the_one_kept():
    inputs, classes = torch.randn(32, 4), torch.arange(32) % 2
    inputs[:, 0] += classes
    contrary = feed(inputs, 1 - classes)  # the more that is learnt, the worse
    trainer = Trainer(nn.Linear(4, 2), PLAIN.overridden({"epochs": 6, "keep": "best", "rate": 0.01}), 0, CPU)
    trainer.fit(feed(inputs, classes), contrary, print)
    best = max(epoch.val_accuracy for epoch in trainer.curves)
    assert trainer.measure(contrary)[1] == trainer.kept.val_accuracy == best > trainer.curves[-1].val_accuracy


def test_the_best_epoch_goes_by_balanced_accuracy():
    inputs, classes = torch.randn(200, 1), (torch.arange(200) < 20).long()
    inputs[:, 0] += 1.5 * classes
    model, data = nn.Linear(1, 2), feed(inputs, classes)
    model.load_state_dict({"weight": torch.tensor([[0.0], [1.5]]), "bias": torch.tensor([0, -1.1])})
    fields = {"epochs": 6, "keep": "best", "rate": 0.002, "balance": False}  # it drifts to the majority
    trainer = Trainer(model, PLAIN.overridden(fields), 0, CPU)
    trainer.fit(data, data, print)
    expected = balanced_accuracy_score(classes, model(inputs).argmax(1))
    assert trainer.kept.val_balanced_accuracy == pytest.approx(expected)
    assert trainer.kept.val_balanced_accuracy == max(epoch.val_balanced_accuracy for epoch in trainer.curves)
    assert trainer.kept.val_accuracy < trainer.curves[-1].val_accuracy


@pytest.mark.parametrize("stopped_after", [2, 4])
def test_a_checkpoint_of_format_1_keeps_its_best_epoch(tmp_path, stopped_after):
    inputs, classes = torch.randn(32, 4), torch.arange(32) % 2
    inputs[:, 0] += classes
    feeds, start = (feed(inputs, classes), feed(inputs, 1 - classes)), nn.Linear(4, 2)
    recipe = PLAIN.overridden({"epochs": 4, "keep": "best", "rate": 0.01})
    saved, states = Checkpoints(tmp_path / "run.pt", Identity("run", "run"), None, None), []
    unbroken = Trainer(copy.deepcopy(start), recipe, 0, CPU, saved)
    unbroken.fit(*feeds, lambda _: states.append(saved.load()))
    old = states[stopped_after - 1]
    del old["answers"]
    for epoch in old["curves"]:
        del epoch["val_balanced_accuracy"]
    saved.save(old)
    resumed = Trainer(start, recipe, 0, CPU, saved)
    resumed.fit(*feeds, print)
    assert resumed.kept.epoch == unbroken.kept.epoch == 1
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_is_present", lambda: True)
    monkeypatch.setattr(devices, "_count_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as with a driver that is too old
    for device in ("auto", "cuda"):
        with (
            pytest.raises(UnavailableError, match=r"can't use cuda:0 \(.+\); try --device cpu"),
            join(device),
        ):
            pass


def test_torchruns_processes_share_the_cores_for_decoding(monkeypatch):
    monkeypatch.setattr(examples, "usable_cores", lambda: 48)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert examples.decoding_threads() == 12
