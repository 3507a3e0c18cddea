"""The geometry of views: which pixels of an image a network gets to see."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

# Whole images are stretched to the nearest of these, which keeps a network's input shapes few.
ASPECTS = tuple(map(Fraction, ("1", "5/4", "4/3", "3/2", "16/9", "2")))


class Size(NamedTuple):
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    def with_short_side(self, side: int) -> "Size":
        short = min(self)
        return Size(side * self.height // short, side * self.width // short)

    def oriented(self, short: int, long: int) -> "Size":
        """The size with these sides that lies the same way as this one."""
        return Size(short, long) if self.width >= self.height else Size(long, short)


class View(NamedTuple):
    """A window on the upright image after resizing it to `canvas`, flipped if `mirror`."""

    canvas: Size
    top: int
    left: int
    size: Size
    mirror: bool = False

    @classmethod
    def whole(cls, size: Size) -> "View":
        return cls(size, 0, 0, size)

    def mirrored(self) -> "View":
        """The same window on the mirrored image."""
        left = self.canvas.width - self.left - self.size.width
        return View(self.canvas, self.top, left, self.size, not self.mirror)


# A vote is one softmax: of a single crop, or of the tiles that together make up a whole image.
Vote = tuple[View, ...]
# From an image's size, a scale and the network's crop side to the votes at that scale.
Layout = Callable[[Size, int, int], list[Vote]]


def centre(image: Size, scale: int, crop: int) -> list[Vote]:
    return [_centred(image.with_short_side(scale), Size(crop, crop))]


def five_crops(image: Size, scale: int, crop: int) -> list[Vote]:
    """The centre, then the corners."""
    return _five_within(View.whole(image.with_short_side(scale)), crop)


def grid(image: Size, scale: int, crop: int) -> list[Vote]:
    """VGG's regular grid of 5 × 5 crops."""
    canvas = image.with_short_side(scale)
    tops, lefts = (_spread(side - crop, 5) for side in canvas)
    return [(View(canvas, top, left, Size(crop, crop)),) for top in tops for left in lefts]


def squares(image: Size, scale: int, crop: int) -> list[Vote]:
    """GoogLeNet's three squares along the image: five crops of each, and each shrunk to a crop."""
    crops = [vote for square in _three_squares(image, scale) for vote in _five_within(square, crop)]
    return crops + [(square,) for square in _three_squares(image, crop)]


def tiles(image: Size, scale: int, _crop: int) -> list[Vote]:
    """The whole image, stretched to a usual aspect ratio, and cut into tiles if longer than 2:1."""
    aspect = max(image) / min(image)
    count = math.ceil(aspect / ASPECTS[-1])
    length = int(scale * min(ASPECTS, key=lambda usual: abs(math.log(usual * count / aspect))))
    canvas, tile = image.oriented(scale, count * length), image.oriented(scale, length)
    tops, lefts = (range(0, whole, part) for whole, part in zip(canvas, tile, strict=True))
    return [tuple(View(canvas, top, left, tile) for top in tops for left in lefts)]


OVERFEAT_SIDES = {245: 245, 281: 317, 317: 389, 389: 461, 425: 497, 461: 569}


def covering(image: Size, scale: int, _crop: int) -> list[Vote]:
    """OverFeat's fixed input sizes: resize to cover one, long side to long side, and centre it."""
    size = image.oriented(scale, OVERFEAT_SIDES[scale])
    zoom = max(Fraction(size.height, image.height), Fraction(size.width, image.width))
    return [_centred(Size(int(image.height * zoom), int(image.width * zoom)), size)]


def _centred(canvas: Size, size: Size) -> Vote:
    top, left = round((canvas.height - size.height) / 2), round((canvas.width - size.width) / 2)
    return (View(canvas, top, left, size),)


def _five_within(region: View, crop: int) -> list[Vote]:
    down, across = region.size.height - crop, region.size.width - crop
    places = [(round(down / 2), round(across / 2)), (0, 0), (down, 0), (0, across), (down, across)]
    size = Size(crop, crop)
    return [(View(region.canvas, region.top + top, region.left + left, size),) for top, left in places]


def _three_squares(image: Size, side: int) -> list[View]:
    canvas = image.with_short_side(side)
    places = zip(_spread(canvas.height - side, 3), _spread(canvas.width - side, 3), strict=True)
    return [View(canvas, top, left, Size(side, side)) for top, left in places]


def _spread(room: int, count: int) -> list[int]:
    return [round(room * step / (count - 1)) for step in range(count)]
