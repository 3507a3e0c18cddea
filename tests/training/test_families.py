"""Each paper's recipe, with only its length changed, learns real photos from its own initialisation."""

import math

import pytest
import torch

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.networks import build
from cnnreg.converters.training.examples import survey
from cnnreg.converters.training.feeds import centre_views, random_views
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.recipes import from_scratch
from cnnreg.converters.training.statistics import fit_preprocessing
from cnnreg.converters.training.weights import initialise
from cnnreg.converters.training.world import World
from cnnreg.datasets import Sample
from tests.photos import PHOTOS as FILES

PHOTOS = 6
STEPS = {"lenet5": 10, "maxout-mnist": 20, "resnet20-cifar": 8}
SLOW_STEPS = {
    "maxout-cifar": 180,
    "nin-cifar": 50,
    "nin": 15,
    "resnet18": 20,
    "bn-inception": 5,
    "googlenet-2014": 12,
    "zfnet": 14,
    "alexnet-2012": 10,
    "overfeat-fast": 8,
    "vgg11": 10,
    "vgg11-lrn": 12,
}


@pytest.mark.parametrize(
    ("name", "steps"),
    [*STEPS.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_STEPS.items())],
)
def test_the_recipe_lowers_the_loss(name, steps):
    torch.manual_seed(0)
    entry, world = lookup(name), World(torch.device("cpu"))
    recipe = from_scratch(entry).overridden({"epochs": steps, "keep": "last"})
    photos = [Sample(str(path), "") for path in FILES[:PHOTOS]]
    examples, _ = survey(photos, range(PHOTOS), entry.preprocessing, quiet=True)
    network = build(name, PHOTOS)
    initialise(network, recipe)
    network.preprocess = fit_preprocessing(examples, recipe)

    trainer, centres = Trainer(network, recipe, 0, world), centre_views(examples, world.device)
    before = trainer.measure(centres).loss
    trainer.fit(random_views(examples, recipe, 0, world.device), centres, lambda _: None)
    # With a class for each photo, only a network that tells them apart gets below log(PHOTOS).
    assert trainer.kept.val_loss < min(before, math.log(PHOTOS)) - 0.01
