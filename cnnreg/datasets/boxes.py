"""A CSV of boxes: a row for each object, with its file, class and corners."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cnnreg.datasets.annotations import cell_of
from cnnreg.datasets.classes import match_classes
from cnnreg.datasets.columns import CLASS_COLUMNS
from cnnreg.datasets.names import SPLITS
from cnnreg.datasets.samples import Sample
from cnnreg.errors import InputError, NotFoundError
from cnnreg.images import probe, read_image
from cnnreg.tables import Row, Table, beside, is_image_name

_SIZED = ("left", "top", "width", "height")
_CORNERS = (
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("left", "top", "right", "bottom"),
    _SIZED,
)
_HEADER = "file,class,x0,y0,x1,y1"
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[1-9][0-9]?,[0-9]{3}")
# Labelling tools let a box stray over the edge. Further out, it was drawn on another size or rotation.
_OVERHANG = 0.1

Corners = tuple[float, ...]


@dataclass(frozen=True)
class Scene:
    """An image and all its objects, if any."""

    image: Sample
    objects: dict[tuple[str, Corners], str] = field(default_factory=dict)  # class and box: where it is listed

    @property
    def samples(self) -> list[Sample]:
        return [Sample(self.image.source, label) for label, _ in self.objects]

    def shares(self, width: int, height: int) -> NDArray[np.float64]:
        """The boxes as shares of the upright image, which must hold them."""
        boxes = np.array([corners for _, corners in self.objects]).reshape(-1, 4) / ((width, height) * 2)
        for box, where in zip(boxes, self.objects.values(), strict=True):
            if abs(box - 0.5).max() > 0.5 + _OVERHANG or box[:2].max() >= 1 or box[2:].min() <= 0:
                raise InputError(
                    f"{where}: the box leaves its image, which is {width}×{height} when upright; "
                    "give pixels of the image at that size"
                )
        return np.asarray(boxes.clip(0, 1))


@dataclass(frozen=True)
class Example:
    """A scene that has been checked."""

    image: Sample
    digest: int
    size: tuple[int, int]  # width and height, upright
    classes: list[int]
    boxes: NDArray[np.float64]  # as shares of the image

    def content(self) -> bytes | InputError:
        return self.image.content()


def open_boxes(path: Path, *, for_evaluation: bool = False) -> list[Scene]:
    """The scenes, sorted. Where a `split` column divides them: those to train on, or those to test on."""
    if not path.exists() or path.is_dir():
        raise NotFoundError(f"{path} is no file; give a CSV with the columns {_HEADER}")
    parts: dict[str, dict[str, Scene]] = {}
    with path.open("rb") as file:
        table = Table(file, str(path))
        class_column, part_column = table.column(CLASS_COLUMNS), table.column(["split"])
        names, corner_columns = _find_corners(table.header)
        if class_column is None or not names:
            raise InputError(f"{path} must start with a header that names its columns, such as {_HEADER}")
        for row in table:
            where = f"{path}, line {row.line}"
            if any(row.cells[len(table.header) :]):
                raise InputError(
                    f"{where} has more cells than the header; put quotes around a cell with commas"
                )
            part = "train" if part_column is None else cell_of(row, part_column).lower()
            if part not in SPLITS:
                raise InputError(f"{where} has the split {part!r}; use train, val or test")
            source = _source(path, row, where)
            scene = parts.setdefault(SPLITS[part], {}).setdefault(source, Scene(Sample(source, "")))
            label, *cells = (cell_of(row, column) for column in (class_column, *corner_columns))
            if label and all(cells):
                scene.objects.setdefault((label, _corners(cells, names == _SIZED, where)), where)
            elif label or any(cells):
                raise InputError(
                    f"{where} lacks its {'corners' if label else 'class'}; "
                    "for an image with no object, leave out both class and corners"
                )
    wanted = ("test", "val", "train") if for_evaluation else ("train",)
    scenes = next((parts[part] for part in wanted if part in parts), {})
    edges = [edge for scene in scenes.values() for _, corners in scene.objects for edge in corners]
    if not edges:
        raise InputError(f"{path} holds no boxes{'' if for_evaluation else ' to train on'}")
    if max(edges) <= 1 + _OVERHANG:
        raise InputError(f"the boxes in {path} are fractions of their images; give them in pixels")
    return [Scene(scene.image, dict(sorted(scene.objects.items()))) for _, scene in sorted(scenes.items())]


def survey(
    scenes: Sequence[Scene], labels: Sequence[str], synsets: Sequence[str], remark: Callable[[str], None]
) -> list[Example]:
    """Check each scene against a model's classes and its image's header. An unreadable one is skipped."""
    indices = iter(match_classes([sample for scene in scenes for sample in scene.samples], labels, synsets))
    examples, failures = [], []
    for scene in scenes:
        classes = list(islice(indices, len(scene.objects)))
        try:
            header, digest = probe(scene.image.read()), scene.image.digest()
            if header.format == "JPEG" and not header.plain_jpeg:  # only decoding shows whether it is whole
                read_image(header, 1)
        except InputError as error:
            failures.append(f"{scene.image.source}: {error}")
            continue
        size = (header.width, header.height)
        examples.append(Example(scene.image, digest, size, classes, scene.shares(*size)))
    if not any(example.classes for example in examples):
        raise InputError(f"no image that has a box can be read; the first is {failures[0]}")
    for failure in failures:
        remark(f"Skipping {failure}")
    return examples


def _find_corners(header: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    headings = [re.sub(r"\(.*\)|[^a-z0-9]", "", cell.casefold()) for cell in header]
    fitting = [names for names in _CORNERS if all(headings.count(name) == 1 for name in names)]
    # With x0, x1 and x2 together, the columns are a polygon's.
    if not fitting or {"x0", "x2"} <= set(headings) or "x3" in headings:
        return (), []
    return fitting[0], [headings.index(name) for name in fitting[0]]


def _source(path: Path, row: Row, where: str) -> str:
    source = beside(str(path.parent), row.path)
    if not (is_image_name(source) or Path(source).is_file()):
        raise InputError(f"{where}: {row.path!r} is not an image file; correct or remove the line")
    return str(Path(source))


def _corners(cells: Sequence[str], sized: bool, where: str) -> Corners:
    for cell in cells:
        if not _NUMBER.fullmatch(cell) or _THOUSANDS.fullmatch(cell):
            raise InputError(f"{where}: write {cell!r} as a plain number of pixels, such as 1234.5")
    x0, y0, x1, y1 = (float(cell.replace(",", ".")) for cell in cells)
    if sized:
        x1, y1 = x0 + x1, y0 + y1
    if x1 <= x0 or y1 <= y0:
        raise InputError(
            f"{where}: the box from ({x0:g}, {y0:g}) to ({x1:g}, {y1:g}) is empty; "
            "give its top left corner, then its bottom right one"
        )
    return x0, y0, x1, y1
