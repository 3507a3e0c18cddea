import pytest
import torch

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.networks import build
from cnnreg.converters.training.plan import TrainingRequest
from cnnreg.converters.training.run import train
from cnnreg.explain.windows import WindowClassifier
from cnnreg.registry import Registry
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from tests.explain.scenes import red_detector, register
from tests.support import picture, register_tiny


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("explain")


@pytest.fixture(scope="package")
def photos(folder):
    """Twelve photos, in two classes."""
    for seed in range(12):
        (place := folder / "photos" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        picture(seed=seed).save(place / f"{seed}.png")
    return folder / "photos"


@pytest.fixture(scope="package")
def registry(folder, photos):
    registry = Registry(folder / "registry")
    register(registry, "pooled", red_detector(pooled=True))
    register(registry, "sliding", red_detector(pooled=False))
    register_tiny(registry, "foreign", kind="imported", convolutional=False)
    torch.manual_seed(0)
    name = "resnet20-cifar"
    register(registry, "residual", build(name, 2), catalogued=name, preprocessing=lookup(name).preprocessing)
    places = {"checkpoints": folder / "checkpoints", "keep_epochs": folder / "epochs"}
    overrides = {"epochs": 2, "hold_out": 0.3}
    train(
        registry, TrainingRequest(network="lenet", data=photos, name="taught", overrides=overrides, **places)
    )
    return registry


@pytest.fixture(scope="package")
def classifier_of(registry):
    with Engine(open_backend("cpu")) as engine:
        yield lambda name: WindowClassifier(engine, registry.resolve(name), registry.file)
