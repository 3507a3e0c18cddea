"""How many planted faults `cnnreg audit` finds: python -m benchmarks.auditing"""

import io
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.common import exported, photos, registry_option
from cnnreg.service.auditing import audit
from cnnreg.service.auditing.findings import WRONG_LABEL
from tests.support import SHARED_DATA, encode

COPIES = {
    "re-encoded": lambda image: Image.open(io.BytesIO(encode(image, "JPEG", quality=50))),
    "resized": lambda image: ImageOps.scale(image, 2 if image.width < 64 else 0.5),
    "mirrored": ImageOps.mirror,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "trimmed": lambda image: ImageOps.crop(image, (image.width // 20, image.height // 20)),
}


def cifar(each):
    """The first test images of each class."""
    classes = defaultdict(list)
    with tarfile.open(SHARED_DATA / "cifar10.tar.xz") as archive:
        for member in archive:
            if (
                member.isfile()
                and "test/" in member.name
                and len(found := classes[Path(member.name).parent.name]) < each
            ):
                found.append(archive.extractfile(member).read())
    return classes


def audited(registry, model, files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        return [
            (Path(each.sample.source).stem, each) for each in audit(registry, model, Path(folder)).findings
        ]


def wrong_labels(registry, model, classes, seed):
    """Change a tenth of the labels. Counts those in the first fifth, all flags, and the right flags."""
    images, random = (
        [(label, image) for label in classes for image in classes[label]],
        np.random.default_rng(seed),
    )
    changed, files = set(random.choice(len(images), len(images) // 10, replace=False).tolist()), {}
    for at, (label, image) in enumerate(images):
        given = random.choice(sorted(set(classes) - {label})) if at in changed else label
        files[f"{given}/{at}.jpg"] = image
    findings = audited(registry, model, files)
    flagged = {int(name) for name, each in findings if WRONG_LABEL in each.problems}
    first_fifth = {int(name) for name, _ in findings[: len(findings) // 5]}
    return len(first_fifth & changed), len(flagged), len(flagged & changed)


def copies(registry, model, images, each=20):
    """By kind, how many planted copies are found; and how many other images are said to have one."""
    files, planted = {f"all/{at}.jpg": image for at, image in enumerate(images)}, {}
    for at, kind in enumerate(list(COPIES) * each):
        planted[at] = kind
        copy = COPIES[kind](Image.open(io.BytesIO(images[at])).convert("RGB"))
        files[f"all/copy-{at}.jpg"] = encode(copy, "JPEG", quality=90)
    groups = {name: finding.copy_group for name, finding in audited(registry, model, files)}
    found = [
        kind for at, kind in planted.items() if groups[str(at)] and groups[str(at)] == groups[f"copy-{at}"]
    ]
    others = sum(bool(groups[str(at)]) for at in range(len(planted), len(images)))
    return {kind: f"{found.count(kind)} of {each}" for kind in COPIES} | {"others": others}


@click.command()
@click.option("--model", default="resnet18")
@click.option("--seeds", default=3)
@registry_option
def main(model, seeds, registry):
    registry, classes = exported(registry, model), cifar(100)
    for seed in range(seeds):
        listed, flagged, rightly = wrong_labels(registry, model, classes, seed)
        print(f"Seed {seed}: {listed} of 100 in the first 200 rows, and {rightly} among {flagged} flagged")
    print(
        "Copies of CIFAR's images:",
        copies(registry, model, [image for row in zip(*classes.values(), strict=True) for image in row]),
    )
    print(
        "Copies of ImageNet's photos:", copies(registry, model, photos(SHARED_DATA / "imagenet" / "images"))
    )


if __name__ == "__main__":
    main()
