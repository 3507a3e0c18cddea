"""Registering a timm or Transformers model, from the hub or from a folder."""

import hashlib
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version as installed_version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from PIL import Image

from cnnreg.converters.configs import CONFIG_FILES
from cnnreg.converters.importing.conventions import Conventions, InputConversion, settle
from cnnreg.converters.importing.registering import REVISION, NotReproducedError, convert, register
from cnnreg.converters.importing.repositories import Repository, download, open_folder
from cnnreg.converters.importing.signature import FREE, TensorSpec
from cnnreg.converters.importing.trial import TrialRun, made_up_pictures
from cnnreg.converters.preprocessing import as_options
from cnnreg.errors import ConflictError, InputError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import Origin
from cnnreg.registry.references import check_name
from cnnreg.service.inference.preprocessing import centre_input

if TYPE_CHECKING:
    from cnnreg.converters.importing.frameworks import FrameworkModel

# Heights and widths, in crops, of pictures on which our preprocessing must give the framework's pixels.
_CHECKED_SHAPES = ((1.31, 1.87), (1.73, 1.19))
_LEVELS_APART = 0.5  # of 255, on average, for preprocessing to count as the same


def import_repository(
    registry: Registry,
    source: str | Path,
    name: str | None = None,
    labels: Sequence[str] | None = None,
    conventions: Conventions | None = None,
    licence: str | None = None,
    remark: Callable[[str], None] = lambda _: None,
) -> Version:
    """Register hf://OWNER/MODEL[@REVISION] or a folder. What is given replaces what the repository says.

    Importing the same files in the same way returns their version, without loading the model.
    """
    given = conventions or Conventions()
    if given.layout or given.scores or given.output:
        raise UsageError("--layout, --scores and --output-tensor are for ONNX files: leave them out")
    if name is not None:
        check_name(name)
    if missing := [library for library in ("timm", "transformers", "onnxscript") if not find_spec(library)]:
        raise ConflictError(f"importing a hub model needs {', '.join(missing)}: pip install 'cnnreg[hub]'")
    repository = open_folder(source) if isinstance(source, Path) else download(source)
    name = name or re.sub(r"[^A-Za-z0-9._-]+", "-", repository.name.rpartition("/")[2]).strip("-._")
    check_name(name)
    origin, fingerprint = _identify(repository, labels, given, licence or repository.licence)
    if existing := registry.find(name, fingerprint):
        return existing
    registry.check_writable()

    from cnnreg.converters.importing import frameworks, tracing

    config, loaded = repository.config, frameworks.load(repository)
    feed = _feed(repository, loaded, given, tracing.INPUT)
    pictures = made_up_pictures(*feed.preprocessing.crop_size)
    scores = tracing.run(loaded.module, images := feed.prepare(pictures))
    sigmoid = not loaded.backbone and (
        scores.shape[1] == 1 or (given.activation or config.activation) == "sigmoid"
    )
    trial = TrialRun(pictures, tracing.OUTPUT, scores, "features" if loaded.backbone else "logits", sigmoid)
    labels = _labels(repository, trial.classes, labels, loaded.labels, remark)
    registry.check_labels(name, labels)

    model = tracing.export(loaded.module, images)
    del loaded
    details = {
        "framework": f"{config.framework} {installed_version(config.framework)}",
        "commit": repository.commit,
    }
    try:
        manifest, graphs = convert(model, feed, trial, labels, details)
    except NotReproducedError:
        raise InputError(
            f"the ONNX graph of {repository.name} doesn't give {config.framework}'s answers, "
            "so nothing was registered"
        ) from None
    network = f"{config.framework}/{config.architecture}"
    manifest = msgspec.structs.replace(manifest, network=network, origin=origin, fingerprint=fingerprint)
    return register(registry, name, manifest, graphs)


def _identify(
    repository: Repository, labels: Sequence[str] | None, given: Conventions, licence: str | None
) -> tuple[Origin, str]:
    """The origin, and a fingerprint of everything that the version is made from."""
    settings = [path for name in CONFIG_FILES if (path := repository.folder / name).is_file()]
    digests = [measure_file(path).sha256 for path in (*repository.weights, *settings)]
    sha256 = digests[0] if len(repository.weights) == 1 else None
    recipe = msgspec.json.encode([REVISION, digests, labels, given.said, licence])
    origin = Origin(kind="imported", source=repository.source, sha256=sha256, licence=licence)
    return origin, hashlib.sha256(recipe).hexdigest()


def _feed(
    repository: Repository, loaded: FrameworkModel, given: Conventions, input_name: str
) -> InputConversion:
    """The user's options over the repository's, which must give the framework's own pixels."""
    tensor = TensorSpec(input_name, "float32", (FREE, loaded.channels, FREE, FREE))
    if loaded.transform and not given.says_geometry:
        own = settle(tensor, Conventions(layout="nchw").over(loaded.preprocessing), labelled=True)
        if not _gives_the_same_pixels(own, loaded.transform):
            raise UsageError(
                f"{repository.name} prepares its images in a way that cnnreg lacks; to accept the closest, "
                f"give {as_options(own.preprocessing)}, and check it with `cnnreg evaluate`"
            )
    return settle(
        tensor, msgspec.structs.replace(given, layout="nchw").over(loaded.preprocessing), labelled=True
    )


def _gives_the_same_pixels(feed: InputConversion, transform: Callable[[Image.Image], object]) -> bool:
    for shape in _CHECKED_SHAPES:
        height, width = (round(feed.preprocessing.crop * share) for share in shape)
        picture = made_up_pictures(height, width)[-1]
        ours = feed.prepare(centre_input(picture, feed.preprocessing)[None])[0].astype(float)
        theirs = np.asarray(
            transform(Image.fromarray(picture).convert("L" if feed.channels == "grey" else "RGB"))
        )
        if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _LEVELS_APART * feed.gain.max():
            return False
    return True


def _labels(
    repository: Repository,
    classes: int,
    given: Sequence[str] | None,
    stated: tuple[str, ...] | None,
    remark: Callable[[str], None],
) -> tuple[str, ...]:
    if not classes:
        if given:
            raise UsageError(f"{repository.name} is a backbone without classes: leave out --labels")
        return ()
    if given is None and stated is None:
        remark(f"{repository.name} doesn't name its classes, so they are numbered; --labels FILE names them.")
    labels = tuple((stated if given is None else given) or map(str, range(classes)))
    if len(labels) != classes:
        raise UsageError(
            f"there are {len(labels)} labels, but the model has {classes} classes: give --labels"
        )
    return labels
