"""Values over a photo."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import PercentFormatter

from cnnreg.explain.drawing.canvas import WIDTH, picture, shortened
from cnnreg.explain.occlusion import Occlusion
from cnnreg.explain.photos import Heat
from cnnreg.service.inference.batches import Pixels

_OPACITY = 0.65
_CLASS_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#d55e00")
_OTHERS = "#ffffff"
_OUTLINED = [withStroke(linewidth=3.5, foreground="black")]


@picture
def score_map(figure: Figure, heat: Heat) -> None:
    plain, scores = _panels(figure, heat.pixels, ["Photo", "Score"])
    plain.imshow(heat.pixels)
    _overlay(figure, scores, heat, "inferno", label="logit")
    y, x = heat.highest
    for axes in (plain, scores):
        axes.plot(x, y, "w+", markersize=14, markeredgewidth=1.6, path_effects=_OUTLINED, clip_on=False)


@picture
def occlusion(figure: Figure, result: Occlusion, labels: Sequence[str]) -> None:
    heat, side = result.probability, result.side
    plain, probability, classes = _panels(figure, heat.pixels, ["Photo", "Probability", "Top class"])
    plain.imshow(heat.pixels)
    _overlay(figure, probability, heat, "inferno_r", format=PercentFormatter(1))
    y, x = heat.lowest
    for axes in (plain, probability):
        corner = (x - side / 2, y - side / 2)
        for colour, width in (("black", 3), ("white", 1.4)):
            axes.add_patch(Rectangle(corner, side, side, fill=False, color=colour, linewidth=width))

    tops = result.top_classes.ravel().tolist()
    counts = Counter(tops)
    commonest = [index for index, _ in counts.most_common(len(_CLASS_COLOURS))]
    colours = dict(zip(commonest, _CLASS_COLOURS, strict=False))
    cells = to_rgba_array([colours.get(index, _OTHERS) for index in tops], _OPACITY)
    classes.imshow(cells.reshape(*heat.values.shape, 4)[heat.nearest_cells()], interpolation="nearest")
    key = [(colour, shortened(labels[index], 32)) for index, colour in colours.items()]
    key += [(_OTHERS, "others")] * (len(counts) > len(colours))
    swatches = [Patch(facecolor=colour, edgecolor="grey", alpha=_OPACITY) for colour, _ in key]
    legend = figure.legend(swatches, ["class"] * len(key), loc="outside lower right", ncols=4)
    for text, (_, label) in zip(legend.get_texts(), key, strict=True):
        text.set_text(label)  # given outright, one that starts with an underscore might be dropped
    figure.set_figheight(figure.get_figheight() + 0.45)


def _panels(figure: Figure, pixels: Pixels, titles: Sequence[str]) -> list[Axes]:
    """Each with the photo in grey: side by side, or stacked for a panorama."""
    height, width, _ = pixels.shape
    rows, columns = (len(titles), 1) if width > 2.5 * height else (1, len(titles))
    figure.set_figheight(rows * (min(5.5, (WIDTH - 1.1) / columns * height / width) + 0.45))
    panels = list(figure.subplots(rows, columns))
    for axes, title in zip(panels, titles, strict=True):
        axes.imshow(pixels.mean(axis=2), cmap="gray", vmin=0, vmax=255)
        axes.set(title=title, xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
        axes.set_axis_off()
    return panels


def _overlay(figure: Figure, axes: Axes, heat: Heat, colours: str, **bar: Any) -> None:
    lowest, highest = float(heat.values.min()), float(heat.values.max())
    shown = axes.imshow(heat.interpolated(), colours, alpha=_OPACITY, vmin=lowest, vmax=highest)
    height, width, _ = heat.pixels.shape
    figure.colorbar(shown, ax=axes, aspect=min(25, 22 * height / width), pad=0.02, **bar)
