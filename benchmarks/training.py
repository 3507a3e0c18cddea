"""Training's time and accuracy: `python -m benchmarks.training --help`.

CIFAR is an unpacked CIFAR-10, as `{train,test}/CLASS/N.jpg`.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

from cnnreg.cli.output import print_table
from cnnreg.registry import Registry
from cnnreg.registry.manifest import WEIGHTS
from tests import support

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
PHOTO_SIZE = (500, 375)
quick_option = click.option("--quick", is_flag=True, help="Only check that it works.")


def cnnreg(folder: Path, *arguments: object) -> tuple[dict[str, Any], float]:
    """The command's first result, and its wall time with start-up and export."""
    started = time.perf_counter()
    done = support.cnnreg(*arguments, "--json", "--registry", folder / "registry")
    return support.json_lines(done.stdout)[0], time.perf_counter() - started


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def write_photos(source: Path, target: Path, count: int) -> Path:
    """The first `count` images of each class, enlarged so that they cost what photos cost to read."""
    for folder in sorted(source.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:count]:
            photo = Image.open(file).resize(PHOTO_SIZE, Image.Resampling.BICUBIC)
            photo.save(target / folder.name / file.name, quality=95)
    return target


def torchvision_script(weights: Path, train: Path, test: Path, epochs: int, freeze: bool) -> float:
    """Transfer learning as it is usually written: random crops, mirrors, SGD and one step down in rate."""
    torch.manual_seed(0)
    normalise = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *normalise]
    )
    centre = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *normalise])
    batches = DataLoader(datasets.ImageFolder(train, augment), batch_size=8, shuffle=True)

    model = models.resnet18()
    model.load_state_dict(load_file(weights))
    model.requires_grad_(not freeze)
    model.fc = nn.Linear(model.fc.in_features, len(batches.dataset.classes))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.001, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, max(1, round(0.7 * epochs)))
    for _ in range(epochs):
        for images, classes in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), classes).backward()
            optimizer.step()
        schedule.step()

    model.eval()
    tests = DataLoader(datasets.ImageFolder(test, centre), batch_size=16)
    with torch.no_grad():
        return (
            torch.cat([model(images).argmax(1) == classes for images, classes in tests]).float().mean().item()
        )


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data", type=FOLDER, default="/usr/share/datasets/fashion-mnist")
@quick_option
def lenet(data: Path, quick: bool) -> None:
    """lenet5 on Fashion-MNIST: 88% within five minutes, and served within 0.2 points."""
    with scratch() as folder:
        trained, seconds = cnnreg(folder, "train", "lenet5", data, *(["--epochs", 1] if quick else []))
        served, _ = cnnreg(folder, "evaluate", "lenet5", data)
    row = (f"{seconds:.0f}", f"{trained['accuracy']:.2%}", f"{served['top1']:.2%}")
    print_table(("SECONDS", "REPORTED", "SERVED"), [row])


@main.command()
@click.argument("cifar", type=FOLDER)
@click.option("--freeze", is_flag=True, help="Train only the output layer.")
@click.option("--photos", default=100, show_default=True, help="For each class, to train on and to test on.")
@click.option("--epochs", default=10, show_default=True, help="Of the script, and of our fine-tuning.")
@click.option("--script/--no-script", default=True, help="Whether to run the torchvision script too.")
@quick_option
def transfer(cifar: Path, freeze: bool, photos: int, epochs: int, script: bool, quick: bool) -> None:
    """resnet18 on ten new classes, against a torchvision script. With --freeze: within two minutes."""
    photos, epochs = (3, 1) if quick else (photos, epochs)
    with scratch() as folder:
        train, test = (write_photos(cifar / part, folder / part, photos) for part in ("train", "test"))
        cnnreg(folder, "export", "resnet18")
        options = [
            "--from",
            "resnet18",
            "--name",
            "mine",
            *(["--freeze"] if freeze else ["--epochs", epochs]),
        ]
        _, seconds = cnnreg(folder, "train", "resnet18", train, *options)
        rows = [("cnnreg", seconds, cnnreg(folder, "evaluate", "mine", test)[0]["top1"])]
        if script:
            registry, started = Registry(folder / "registry"), time.perf_counter()
            weights = registry.file(registry.resolve("resnet18"), WEIGHTS)
            accuracy = torchvision_script(weights, train, test, epochs, freeze)
            rows.append(("torchvision script, with its test", time.perf_counter() - started, accuracy))
    print_table(("", "SECONDS", "TOP-1"), [(who, f"{took:.0f}", f"{top1:.1%}") for who, took, top1 in rows])


@main.command()
@click.argument("cifar", type=FOLDER)
@click.option("--epochs", default=164, show_default=True)
@quick_option
def degradation(cifar: Path, epochs: int, quick: bool) -> None:
    """Plain against residual networks of depth 20 and 56. It wants a GPU.

    The paper's degradation shows as plain56 having a higher training error than plain20.
    """
    rows = []
    with scratch() as folder:
        if quick:
            cifar, epochs = write_photos(cifar / "train", folder / "few", 5), 1
        for network in ("plain20-cifar", "plain56-cifar", "resnet20-cifar", "resnet56-cifar"):
            trained, seconds = cnnreg(folder, "train", network, cifar, "--epochs", epochs)
            errors = (1 - trained["curves"][-1][figure] for figure in ("accuracy", "val_accuracy"))
            rows.append((network, *(f"{error:.2%}" for error in errors), f"{seconds:.0f}"))
    print_table(("NETWORK", "TRAINING ERROR", "TEST ERROR", "SECONDS"), rows)


if __name__ == "__main__":
    main()
