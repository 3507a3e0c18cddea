"""Pictures of boxes, and where to save them."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from cnnreg.errors import UsageError
from cnnreg.images import read_image
from cnnreg.records import Box
from cnnreg.tables import is_image_name

# Okabe and Ito's colours, which colour-blind eyes tell apart; black text shows on each of these.
_COLOURS = ("#f0e442", "#56b4e9", "#e69f00", "#2fc79e", "#e092bd", "#ffffff")
_FORMATS = (".png", ".jpg", ".jpeg")
_SMALLEST_PICTURE = 200
# The runners-up among a version's guesses mostly frame the same object, and would only hide the best.
_FAINTEST_SHARE = 0.1
_LONGEST_LABEL = 40

Area = tuple[float, float, float, float]


def destinations(target: Path, images: Sequence[str]) -> list[Path]:
    """A file for each image's picture: `target` itself, or one in that folder. None is one of the images."""
    if pipe := next((image for image in images if Path(image).is_fifo()), None):
        raise UsageError(f"{pipe} is a pipe, and --draw reads each image twice; save it to a file first")
    if not target.is_dir() and is_image_name(target.name):
        if len(images) > 1:
            raise UsageError(f"{len(images)} pictures don't fit in {target}; give --draw a folder")
        if target.suffix.lower() not in _FORMATS:
            raise UsageError(f"pictures are saved as {', '.join(_FORMATS)}, not as {target.suffix}")
        paths = [target]
    elif target.is_file():
        raise UsageError(f"{target} is a file; give --draw a folder, or a name that ends in .png")
    else:
        counts: dict[str, int] = {}
        paths = []
        for stem in (Path(image).stem for image in images):
            count = counts[stem.casefold()] = counts.get(stem.casefold(), 0) + 1
            paths.append(target / f"{stem}.boxes{f'-{count}' if count > 1 else ''}.png")
    originals = {_identity(path) for path in map(Path, images) if path.exists()}
    if clash := next((path for path in paths if path.exists() and _identity(path) in originals), None):
        raise UsageError(f"{clash} is one of the images; draw somewhere else")
    return paths


def draw(image: bytes, boxes: Sequence[Box]) -> Image.Image:
    """The upright image under its labelled boxes. A tiny one is enlarged, to make room for the labels."""
    picture = Image.fromarray(read_image(image).pixels())
    zoom = 1 if max(picture.size) >= _SMALLEST_PICTURE else -(-2 * _SMALLEST_PICTURE // max(picture.size))
    picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
    size = max(12, round((picture.width * picture.height) ** 0.5 / 32))
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
    pen = ImageDraw.Draw(picture)

    shown = [box for box in boxes if box.probability >= _FAINTEST_SHARE * boxes[0].probability]
    classes = dict.fromkeys(box.index for box in shown)
    colours = {index: _COLOURS[place % len(_COLOURS)] for place, index in enumerate(classes)}
    for box in reversed(shown):
        x0, y0, x1, y1 = (zoom * edge for edge in box.box)
        frame = (x0, y0, max(x0, x1 - 1), max(y0, y1 - 1))
        pen.rectangle(frame, outline="black", width=size // 6 + 1)
        pen.rectangle(frame, outline=colours[box.index], width=size // 6)
    taken: list[Area] = []
    for box in shown:
        text = f" {' '.join(box.label.split())[:_LONGEST_LABEL]}: {box.probability:.0%} "
        corner = (zoom * box.box[0], zoom * box.box[1])
        taken.append(area := _free_area(corner, (font.getlength(text), 1.25 * size), picture.size, taken))
        pen.rectangle(area, fill=colours[box.index])
        pen.text(area[:2], text, fill="black", font=font)
    return picture


def _free_area(
    corner: tuple[float, float], size: tuple[float, float], picture: tuple[int, int], taken: Sequence[Area]
) -> Area:
    """Room for a label: above its box, else as little below that as the better boxes' labels allow."""
    left, top = max(0, min(corner[0], picture[0] - size[0])), max(0, corner[1] - size[1])
    for other in sorted(taken, key=lambda area: area[1]):
        if other[0] < left + size[0] and left < other[2] and other[1] < top + size[1] and top < other[3]:
            top = other[3]
    return left, top, left + size[0], top + size[1]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
