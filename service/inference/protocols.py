"""Test-time protocols as data: which views an image gets, and how much each counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from cnnreg.errors import UsageError, listing
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, OFFSET, Manifest
from cnnreg.service.inference import views
from cnnreg.service.inference.views import Layout, Size, Vote

MAX_SCALES = 8
MAX_SCALE = 1024
# The papers' own scales make sense only for networks whose input is about 224 pixels.
PAPER_CROPS = range(192, 257)


@dataclass(frozen=True)
class Pass:
    """One layout at each of some scales. Its votes count equally, and so do a protocol's passes."""

    layout: Layout
    graph: str = CLASSIFIER
    scales: tuple[int, ...] = ()  # none: the version's, or the caller's for a whole image
    mirror: bool = True


@dataclass(frozen=True)
class Protocol:
    name: str
    passes: tuple[Pass, ...]
    # Counts of votes after which a clear winner ends the protocol early.
    checkpoints: tuple[int, ...] = ()
    crop: int = 0  # set by `choose`


class Ballot(NamedTuple):
    graph: str
    views: Vote
    weight: float


_VGG_SCALES = (256, 384, 512)
_VGG_GRID = Pass(views.grid, scales=_VGG_SCALES)

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("center", (Pass(views.centre, mirror=False),)),
        Protocol("ten-crop", (Pass(views.five_crops),)),
        Protocol("adaptive", (Pass(views.five_crops),), checkpoints=(1, 2, 4, 6)),
        Protocol("dense", (Pass(views.tiles, CONVOLUTIONAL),)),
        Protocol("multi-scale", (Pass(views.tiles, CONVOLUTIONAL),)),
        Protocol("vgg-150", (_VGG_GRID,)),
        Protocol("vgg-fused", (_VGG_GRID, Pass(views.tiles, CONVOLUTIONAL, _VGG_SCALES))),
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
    passes = tuple(replace(each, scales=each.scales or chosen) for each in protocol.passes)
    return replace(protocol, passes=passes, crop=manifest.preprocessing.crop)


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


@lru_cache(maxsize=1024)
def ballots(protocol: Protocol, image: Size) -> tuple[Ballot, ...]:
    """Every vote on an image of this size, with weights that sum to one."""
    result: list[Ballot] = []
    for each in protocol.passes:
        votes = [vote for scale in each.scales for vote in each.layout(image, scale, protocol.crop)]
        if each.mirror:
            votes = _with_mirrors(votes)
        result += (Ballot(each.graph, vote, 1 / len(votes) / len(protocol.passes)) for vote in votes)
    return tuple(result)


def _with_mirrors(votes: list[Vote]) -> list[Vote]:
    """Add each vote's mirror image. Mirrored and plain alternate, so that any first few are a fair sample."""
    first, *rest = [(vote, tuple(view.mirrored() for view in vote)) for vote in votes]
    return [*first, *(pair[(place + lap) % 2] for lap in (0, 1) for place, pair in enumerate(rest))]


def input_sizes(protocol: Protocol) -> dict[str, set[Size]]:
    """For each graph, every size of view that the protocol can ever ask of it."""
    short = math.lcm(*(aspect.denominator for aspect in views.ASPECTS))
    wide = [Size(short, int(short * aspect)) for aspect in views.ASPECTS]
    sizes: dict[str, set[Size]] = {}
    for image in [*wide, *(Size(width, height) for height, width in wide)]:
        for ballot in ballots(protocol, image):
            sizes.setdefault(ballot.graph, set()).add(ballot.views[0].size)
    return sizes
