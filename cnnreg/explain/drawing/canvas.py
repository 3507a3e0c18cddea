"""What all pictures share: their width, their style and their heading."""

import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Concatenate

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

WIDTH = 9.0  # inches
MARGIN = 0.15
_LINE = 0.22
_INK, _QUIET = "#1c2330", "#5d6778"
_STYLE = {
    "text.parse_math": False,  # or a label with two dollar signs would be typeset
    "font.size": 9,
    "axes.titlesize": 10,
    "text.color": _INK,
    "axes.edgecolor": _QUIET,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e2e6ec",
    "legend.frameon": False,
    "figure.dpi": 110,
}


def picture[**Content](draw: Callable[Concatenate[Figure, Content], None]) -> Callable[Content, Image.Image]:
    """Turns a function that fills a figure, and sets its height, into one that gives the picture."""

    def rendered(*content: Content.args, **named: Content.kwargs) -> Image.Image:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = Figure((WIDTH, WIDTH), layout="compressed")
            draw(figure, *content, **named)
            figure.savefig(file := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
        return Image.open(file).convert("RGB")

    return rendered


def titled(image: Image.Image, title: str, caption: str) -> Image.Image:
    return Image.fromarray(np.vstack([np.asarray(part) for part in (_heading(title, caption), image)]))


def shortened(text: str, most: int) -> str:
    """One printable line."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


@picture
def _heading(figure: Figure, title: str, caption: str) -> None:
    lines = [(line, 12.0, "bold", _INK) for line in textwrap.wrap(shortened(title, 240), 80)]
    lines += [(line, 9.5, "normal", _QUIET) for line in textwrap.wrap(shortened(caption, 480), 122)]
    height = 1.4 * MARGIN + _LINE * len(lines)
    figure.set(figheight=height, layout_engine="none")
    for row, (line, size, weight, colour) in enumerate(lines):
        y = 1 - (MARGIN + _LINE * (row + 0.65)) / height
        figure.text(MARGIN / WIDTH, y, line, size=size, weight=weight, color=colour)
