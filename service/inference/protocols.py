"""Test-time protocols as data: which views an image gets, and how much each counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from cnnreg.errors import UsageError, listing
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, OFFSET, Manifest, Preprocessing
from cnnreg.service.inference import schedules, views
from cnnreg.service.inference.views import Ints, Layout, Size

MAX_SCALES = 8
MAX_SCALE = 1024
# The papers' own scales make sense only for networks whose input is about 224 pixels.
PAPER_CROPS = range(192, 257)
# Images of every usual aspect ratio, both ways round, and of one that is not usual.
_SAMPLE_SIZES = 1000 * np.concatenate([views.ASPECTS, views.ASPECTS[:, ::-1], [(10, 11)]])
_PHOTO_SIZES = np.array([(3000, 4000), (4000, 3000)])


@dataclass(frozen=True)
class Pass:
    """One layout at each of some scales. Its votes count equally, and so do a protocol's passes."""

    layout: Layout
    graph: str = CLASSIFIER
    scales: tuple[int, ...] = ()  # none: the version's, or the caller's for a whole image
    mirror: bool = True
    preprocessing: Preprocessing | None = None  # set by `choose`
    order: tuple[int, ...] = ()  # of its votes, if that is not the layout's

    def views(self, sizes: Ints) -> Ints:
        """The view table for images of these sizes, as [images, votes, columns]."""
        steps = self.preprocessing
        assert steps is not None
        sizes = views.as_seen(sizes, steps)
        table = np.concatenate([self.layout(sizes, scale, steps) for scale in self.scales], axis=1)
        table = views.with_mirrors(table) if self.mirror else table
        table = table[:, self.order] if self.order else table
        table[..., views.VOTE], table[..., views.STYLE] = np.arange(table.shape[1]), views.style_of(steps)
        return table

    def sample(self) -> Ints:
        """A table that has every size of view, and in which votes share a canvas only if they always do."""
        return self.views(_SAMPLE_SIZES)

    def input_sizes(self) -> set[Size]:
        return {Size(*size) for size in self.sample()[..., views.SIZE].reshape(-1, 2).tolist()}


@dataclass(frozen=True)
class Protocol:
    name: str
    passes: tuple[Pass, ...]
    # Only for one that stops early:
    full: str | None = None  # the protocol whose top class it keeps
    threshold: float = 0.0  # how far the best class must lead after one vote, unless the version is tuned
    checkpoints: tuple[
        int, ...
    ] = ()  # counts of votes that end the stages; none: `schedules` orders and cuts
    other_scales: bool = False  # whether the caller chose them, so that no tuning has seen them

    @property
    def stops_early(self) -> bool:
        return self.full is not None


_VGG_SCALES = (256, 384, 512)
_VGG_GRID = Pass(views.grid, scales=_VGG_SCALES)

_IN_FULL = {
    "center": (Pass(views.centre_crop, mirror=False),),
    "ten-crop": (Pass(views.five_crops),),
    "dense": (Pass(views.stretched, CONVOLUTIONAL),),
    "multi-scale": (Pass(views.stretched, CONVOLUTIONAL),),
    "vgg-150": (_VGG_GRID,),
    "vgg-fused": (_VGG_GRID, Pass(views.stretched, CONVOLUTIONAL, _VGG_SCALES)),
    "googlenet-144": (Pass(views.squares, scales=(256, 288, 320, 352)),),
    "overfeat": (Pass(views.covering, OFFSET, tuple(views.OVERFEAT_SIDES)),),
}
# See docs/protocols.md for how these were chosen.
_THRESHOLDS = {"dense": 0.4, "multi-scale": 0.4, "vgg-150": 0.9, "vgg-fused": 0.7, "googlenet-144": 0.6}
# For `export` to give the published weights. The usual 0.6 is what stored versions have always answered by.
PUBLISHED_THRESHOLDS = {"adaptive": 0.7}

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        *(Protocol(name, passes) for name, passes in _IN_FULL.items()),
        Protocol("adaptive", _IN_FULL["ten-crop"], "ten-crop", 0.6, checkpoints=(1, 2, 4, 6)),
        *(Protocol(f"adaptive-{name}", _IN_FULL[name], name, lead) for name, lead in _THRESHOLDS.items()),
    )
}
FOR_ENSEMBLES = "center"
TAKE_SCALES = ("dense", "multi-scale", "adaptive-dense", "adaptive-multi-scale")


def named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise UsageError(f"there is no protocol {name[:100]!r}; the protocols are {listing(PROTOCOLS)}")
    return PROTOCOLS[name]


def default_name(manifests: Sequence[Manifest], *, all_probabilities: bool = False) -> str:
    """Stopping early keeps only the top class, so it is no default where the rest matters."""
    name = manifests[0].default_protocol
    if len(manifests) > 1:
        return FOR_ENSEMBLES
    return "center" if all_probabilities and named(name).stops_early else name


def choose(name: str, manifest: Manifest, scales: Sequence[int] = ()) -> Protocol:
    """The protocol fitted to a version, or the reason why it doesn't suit."""
    protocol = named(name)
    if reason := _misfit(protocol, manifest):
        raise UsageError(f"{name} {reason}; this version takes {listing(suitable(manifest))}")
    if scales and name not in TAKE_SCALES:
        raise UsageError(
            f"{name} has its own scales; only dense and multi-scale, adaptive or not, take others"
        )
    check_scales(scales, manifest)
    steps = manifest.preprocessing
    usual = (manifest.scales if (protocol.full or name) == "multi-scale" else ()) or (min(steps.resize_size),)
    chosen = tuple(sorted(set(scales))) or usual
    passes = tuple(
        replace(each, scales=each.scales or chosen, preprocessing=steps) for each in protocol.passes
    )
    if protocol.stops_early and not protocol.checkpoints:
        passes = tuple(map(_unlike_first, passes))
    threshold = manifest.thresholds.get(name, protocol.threshold)
    return replace(protocol, passes=passes, threshold=threshold, other_scales=chosen != usual)


def as_cropped(manifest: Manifest) -> Protocol:
    """`center`, for pixels that are a crop already."""
    steps, protocol = views.uncropped(manifest.preprocessing), PROTOCOLS["center"]
    return replace(protocol, passes=(replace(protocol.passes[0], scales=(steps.crop,), preprocessing=steps),))


def suitable(manifest: Manifest) -> list[str]:
    return [name for name, protocol in PROTOCOLS.items() if not _misfit(protocol, manifest)]


def check_scales(scales: Sequence[int], manifest: Manifest) -> None:
    if len(scales) > MAX_SCALES:
        raise UsageError(f"{len(scales)} scales are too many; the limit is {MAX_SCALES}")
    smallest = manifest.preprocessing.crop
    for scale in scales:
        if not smallest <= scale <= MAX_SCALE:
            raise UsageError(
                f"the scale {scale} is out of range; this version takes {smallest} to {MAX_SCALE}"
            )


def takes_any_size(manifest: Manifest) -> bool:
    """Whether the version can run on whole images. Scales and grids are stated for square crops only."""
    height, width = manifest.preprocessing.crop_size
    return CONVOLUTIONAL in manifest.files and height == width


@lru_cache(maxsize=64)
def _unlike_first(each: Pass) -> Pass:
    """The same votes, in the order for stopping early."""
    table, steps = each.views(_PHOTO_SIZES), each.preprocessing
    assert steps is not None
    if each.graph == CLASSIFIER:
        return replace(each, order=tuple(schedules.order_crops(table)))
    return replace(each, order=tuple(schedules.order_whole_images(table, min(steps.resize_size))))


def _misfit(protocol: Protocol, manifest: Manifest) -> str | None:
    height, width = manifest.preprocessing.crop_size
    if protocol.stops_early and not manifest.labels:
        return "stops once one class leads, and a backbone has no classes"
    for each in protocol.passes:
        if each.graph == OFFSET and OFFSET not in manifest.files:
            return "needs offset pooling, which only the OverFeat networks have"
        if each.graph != CLASSIFIER and not takes_any_size(manifest):
            return "needs a fully-convolutional graph, and this version takes only one input size"
        if each.scales and height != width:
            return f"is laid out for square inputs, not {width}×{height}"
        if each.scales and height not in PAPER_CROPS:
            return f"is laid out for inputs of about 224 pixels, not {height}"
    return None
