"""The kinds that look inside a network. They need its torch weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from cnnreg.converters.checkpoints import read_weights
from cnnreg.converters.convert import load_network
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.preprocessing import Whiten
from cnnreg.converters.training.checkpoints import kept_epochs
from cnnreg.converters.training.feeds import as_images
from cnnreg.converters.weights import network_from
from cnnreg.errors import ConflictError, InputError, NotFoundError
from cnnreg.explain import drawing
from cnnreg.explain.crops import Crops
from cnnreg.explain.deconvnet import Deconvnet, FeatureCell, is_sequential
from cnnreg.explain.explanation import Explanation, model_name
from cnnreg.explain.layers import Layer, feature_maps, find_layer, first_filters
from cnnreg.explain.photos import Photo
from cnnreg.explain.responses import deviations, responding_layers
from cnnreg.explain.strongest import Hit, patch, strongest
from cnnreg.registry import Registry, Version
from cnnreg.service.inference.batches import Floats, Pixels
from cnnreg.service.inference.preprocessing import centre_input
from cnnreg.service.inference.views import uncropped

MAX_ASPECT_RATIO = 8
MOST_EPOCHS = 8


@dataclass(frozen=True)
class Subject:
    """A version with its torch network."""

    version: Version
    network: Network

    @classmethod
    def load(cls, registry: Registry, version: Version) -> Self:
        return cls(version, load_network(registry, version).requires_grad_(False))

    def __str__(self) -> str:
        return model_name(self.version)

    def layer(self, name: str | None, maps: Sequence[int] = ()) -> Layer:
        layer = find_layer(self.network, self.version.manifest.preprocessing.crop, name)
        layer.check_maps(maps)
        return layer

    def view(self, photo: Photo) -> Pixels:
        """All of the photo, but only its centre where whitening fixes the size."""
        steps = self.version.manifest.preprocessing
        pixels = photo.fitted(steps)
        if steps.fit == "pad":
            return centre_input(pixels, uncropped(steps))
        if isinstance(self.network.preprocess, Whiten):
            (height, width), (top, left) = (
                steps.crop_size,
                np.subtract(pixels.shape[:2], steps.crop_size) // 2,
            )
            return pixels[top : top + height, left : left + width]
        if max(photo.size) > MAX_ASPECT_RATIO * min(photo.size):
            raise InputError(f"{photo.name!r} is over {MAX_ASPECT_RATIO}:1, too long to look inside; crop it")
        return pixels

    def require_sequential(self, kind: str) -> None:
        if not is_sequential(self.network):
            raise ConflictError(
                f"{kind} needs a sequential network, such as VGG or ZFNet, and {self.version} has "
                "branches, which a deconvnet can't follow; use activations or top9"
            )


def explain_filters(subject: Subject) -> Explanation:
    name, weights = first_filters(subject.network)
    count, _, side, _ = weights.shape
    title = f"The first filters of {subject}"
    caption = f"{name} has {count} of {side}×{side} pixels, shown on one scale. Mid-grey is zero."
    picture = drawing.filters(weights.permute(0, 2, 3, 1).numpy())
    return Explanation("filters", title, caption, picture, {"layer": name})


def explain_activations(
    subject: Subject, photo: Photo, name: str | None = None, maps: Sequence[int] = ()
) -> Explanation:
    layer, pixels = subject.layer(name, maps), subject.view(photo)
    (activations,) = feature_maps(subject.network, layer, _as_batch(pixels))
    peaks = activations.amax((1, 2))
    shown = maps or peaks.argsort(descending=True, stable=True)[:23].tolist()
    title = f"Feature maps of {subject} at {layer.name}, for {photo.name}"
    caption = f"{_which(shown, layer, chosen=bool(maps))} Each is scaled to its own peak, given in brackets."
    picture = drawing.activations(pixels, {map: activations[map].numpy() for map in shown})
    facts = {"layer": layer.name, "maps": [{"map": map, "activation": float(peaks[map])} for map in shown]}
    return Explanation("activations", title, caption, picture, facts)


def explain_deconv(
    subject: Subject, photo: Photo, name: str | None = None, maps: Sequence[int] = ()
) -> Explanation:
    subject.require_sequential("deconv")
    layer, pixels = subject.layer(name, maps), subject.view(photo)
    images = _as_batch(pixels)
    hits = [hit for (hit,) in strongest(subject.network, layer, [images], 1, maps or 4).values()]
    deconvnet = Deconvnet(subject.network, layer, images[0])
    views = {hit.unit.map: _view(layer, hit, pixels, deconvnet) for hit in hits}
    title = f"What excites {subject} at {layer.name} in {photo.name}"
    caption = (
        f"{_which(hits, layer, chosen=bool(maps))} The highest activation of each, given in brackets, "
        "is projected back to pixels, beside the patch that it sees."
    )
    units = [
        {"map": unit.map, "activation": activation, "at": photo.point(pixels, *_centre(layer, unit))}
        for _, unit, activation in hits
    ]
    picture = drawing.projections(views)
    return Explanation("deconv", title, caption, picture, {"layer": layer.name, "maps": units})


def explain_top9(
    subject: Subject, crops: Crops, name: str | None = None, maps: Sequence[int] = ()
) -> Explanation:
    network, layer = subject.network, subject.layer(name, maps)
    found = strongest(network, layer, crops.batches("Searching"), 9, maps or 4)
    views = {map: [_view_in(crops, network, layer, hit) for hit in hits] for map, hits in found.items()}
    title = f"What excites {subject} most at {layer.name}"
    beside = (
        "beside their projections" if is_sequential(network) else "alone: a deconvnet can't follow branches"
    )
    caption = (
        f"{_which(list(found), layer, chosen=bool(maps))} "
        f"Each one's nine best patches, from {crops.description}, stand {beside}."
    )
    rows = [{"map": map, "hits": [_hit_facts(crops, hit) for hit in hits]} for map, hits in found.items()]
    picture = drawing.top_nine(views)
    return Explanation("top9", title, caption, picture, {"layer": layer.name, "maps": rows})


def explain_evolution(
    subject: Subject, crops: Crops, folder: Path, name: str | None = None, maps: Sequence[int] = ()
) -> Explanation:
    """`folder` is the one that `train --keep-epochs` filled."""
    subject.require_sequential("evolution")
    layer, files = subject.layer(name, maps), kept_epochs(folder, subject.version)
    if not files:
        raise NotFoundError(f"the epochs are gone from {folder}; train again with --keep-epochs {folder}")
    shown = list(maps)
    views: dict[int, dict[int, drawing.UnitView]] = {}
    for epoch in reversed(spread_epochs(list(files))):  # the last one chooses the maps
        network = network_from(read_weights(files[epoch]), subject.version.manifest, str(files[epoch]))
        found = strongest(network, layer, crops.batches(f"Epoch {epoch}"), 1, shown or 6)
        shown = list(found)
        views = {epoch: {map: _view_in(crops, network, layer, hit) for map, (hit,) in found.items()}} | views
    title = f"How {layer.name} of {subject} grew in training"
    caption = (
        f"{_which(shown, layer, chosen=bool(maps))} Each one's highest activation in {crops.description} is "
        "projected back to pixels. A sudden change means that another image won."
    )
    facts = {"layer": layer.name, "maps": shown, "epochs": list(views)}
    return Explanation("evolution", title, caption, drawing.evolution(views), facts)


def explain_responses(subjects: Sequence[Subject], samples: Sequence[Crops]) -> Explanation:
    """`samples` holds the same images for each subject, cut as its network takes them."""
    for subject in subjects:
        if not responding_layers(subject.network):
            raise ConflictError(f"{subject.version} has no 3×3 convolutions, which are what responses plots")
    spreads = {
        str(subject): deviations(subject.network, crops.batches(str(subject)))
        for subject, crops in zip(subjects, samples, strict=True)
    }
    title = "Layer responses"
    caption = (
        "The standard deviation of each 3×3 convolution's output, after any batch normalisation and "
        f"before ReLU or addition, over {samples[0].description}."
    )
    picture = drawing.responses(spreads)
    return Explanation("responses", title, caption, picture, {"deviations": spreads})


def spread_epochs(epochs: Sequence[int]) -> list[int]:
    """The first, the last, and more early ones than late, since filters change most at the start."""
    if len(epochs) <= MOST_EPOCHS:
        return list(epochs)
    steps = np.arange(MOST_EPOCHS)
    extra = np.geomspace(1, len(epochs) - MOST_EPOCHS + 1, MOST_EPOCHS).round().astype(int) - 1
    return [epochs[at] for at in steps + extra]


def _as_batch(pixels: Pixels) -> Tensor:
    return as_images(pixels[None].copy())  # torch wants memory that it may write to


def _which(shown: Sequence[object], layer: Layer, chosen: bool) -> str:
    if len(shown) == layer.map.channels:
        return f"All {len(shown)} maps."
    return f"{len(shown)} of {layer.map.channels} maps{'' if chosen else ', the strongest'}."


def _centre(layer: Layer, unit: FeatureCell) -> tuple[float, float]:
    return layer.map.centre + unit.y * layer.map.stride, layer.map.centre + unit.x * layer.map.stride


def _hit_facts(crops: Crops, hit: Hit) -> dict[str, object]:
    return {"source": crops.source(hit.image), "activation": hit.activation}


def _view_in(crops: Crops, network: Network, layer: Layer, hit: Hit) -> drawing.UnitView:
    pixels = crops[hit.image]
    deconvnet = Deconvnet(network, layer, _as_batch(pixels)[0]) if is_sequential(network) else None
    return _view(layer, hit, pixels, deconvnet)


def _view(layer: Layer, hit: Hit, pixels: Pixels, deconvnet: Deconvnet | None) -> drawing.UnitView:
    window = patch(layer, hit.unit, *pixels.shape[:2])
    projection: Floats | None = None
    if deconvnet:
        projection = deconvnet.project(hit.unit).permute(1, 2, 0).numpy()[window]
    return drawing.UnitView(hit.activation, pixels[window], projection)
