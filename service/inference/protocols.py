"""Test-time protocols as data: which views an image gets, and how much each counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cnnreg.errors import UsageError, listing
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, OFFSET, Manifest
from cnnreg.service.inference import views
from cnnreg.service.inference.views import Ints, Layout, Size

MAX_SCALES = 8
MAX_SCALE = 1024
# The papers' own scales make sense only for networks whose input is about 224 pixels.
PAPER_CROPS = range(192, 257)
# Images of every usual aspect ratio, both ways round, and of one that is not usual.
_SAMPLE_SIZES = 1000 * np.concatenate([views.ASPECTS, views.ASPECTS[:, ::-1], [(10, 11)]])


@dataclass(frozen=True)
class Pass:
    """One layout at each of some scales. Its votes count equally, and so do a protocol's passes."""

    layout: Layout
    graph: str = CLASSIFIER
    scales: tuple[int, ...] = ()  # none: the version's, or the caller's for a whole image
    mirror: bool = True
    crop: int = 0  # set by `choose`

    def views(self, sizes: Ints) -> Ints:
        """The view table for images of these sizes, as [images, votes, columns]."""
        table = np.concatenate([self.layout(sizes, scale, self.crop) for scale in self.scales], axis=1)
        table = views.with_mirrors(table) if self.mirror else table
        table[..., views.VOTE] = np.arange(table.shape[1])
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
    # Counts of votes after which a clear winner ends the protocol early.
    checkpoints: tuple[int, ...] = ()


_VGG_SCALES = (256, 384, 512)
_VGG_GRID = Pass(views.grid, scales=_VGG_SCALES)

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("center", (Pass(views.centre, mirror=False),)),
        Protocol("ten-crop", (Pass(views.five_crops),)),
        Protocol("adaptive", (Pass(views.five_crops),), checkpoints=(1, 2, 4, 6)),
        Protocol("dense", (Pass(views.stretched, CONVOLUTIONAL),)),
        Protocol("multi-scale", (Pass(views.stretched, CONVOLUTIONAL),)),
        Protocol("vgg-150", (_VGG_GRID,)),
        Protocol("vgg-fused", (_VGG_GRID, Pass(views.stretched, CONVOLUTIONAL, _VGG_SCALES))),
        Protocol("googlenet-144", (Pass(views.squares, scales=(256, 288, 320, 352)),)),
        Protocol("overfeat", (Pass(views.covering, OFFSET, tuple(views.OVERFEAT_SIDES)),)),
    )
}
FOR_ENSEMBLES = "center"
TAKE_SCALES = ("dense", "multi-scale")


def named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise UsageError(f"there is no protocol {name[:100]!r}; the protocols are {listing(PROTOCOLS)}")
    return PROTOCOLS[name]


def default_name(manifests: Sequence[Manifest], *, all_probabilities: bool = False) -> str:
    """`adaptive` keeps only ten-crop's top class, so it is no default where the rest matters."""
    name = manifests[0].default_protocol
    if len(manifests) > 1:
        return FOR_ENSEMBLES
    return "center" if all_probabilities and named(name).checkpoints else name


def choose(name: str, manifest: Manifest, scales: Sequence[int] = ()) -> Protocol:
    """The protocol fitted to a version, or the reason why it doesn't suit."""
    protocol = named(name)
    if reason := _misfit(protocol, manifest):
        raise UsageError(f"{name} {reason}; this version takes {listing(suitable(manifest))}")
    if scales and name not in TAKE_SCALES:
        raise UsageError(f"{name} has its own scales; only {' and '.join(TAKE_SCALES)} take others")
    check_scales(scales, manifest)
    usual = manifest.scales if name == "multi-scale" else ()
    chosen = tuple(sorted(set(scales))) or usual or (manifest.preprocessing.resize,)
    crop = manifest.preprocessing.crop
    passes = tuple(replace(each, scales=each.scales or chosen, crop=crop) for each in protocol.passes)
    return replace(protocol, passes=passes)


def as_cropped(manifest: Manifest) -> Protocol:
    """`center`, for pixels that are a crop already."""
    crop, protocol = manifest.preprocessing.crop, PROTOCOLS["center"]
    return replace(protocol, passes=(replace(protocol.passes[0], scales=(crop,), crop=crop),))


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


def _misfit(protocol: Protocol, manifest: Manifest) -> str | None:
    crop = manifest.preprocessing.crop
    for each in protocol.passes:
        if each.graph == OFFSET and OFFSET not in manifest.files:
            return "needs offset pooling, which only the OverFeat networks have"
        if each.graph not in manifest.files:
            return "needs a fully-convolutional graph, and this version takes only one input size"
        if each.scales and crop not in PAPER_CROPS:
            return f"is laid out for inputs of about 224 pixels, not {crop}"
    return None
