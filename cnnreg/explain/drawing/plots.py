"""A line for each version."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cnnreg.explain.drawing.canvas import picture


class Curves(NamedTuple):
    """The error after each epoch."""

    epochs: list[int]
    training: list[float]
    held_out: list[float]


@picture
def curves(figure: Figure, versions: Mapping[str, Curves]) -> None:
    axes = figure.subplots()
    for name, (epochs, training, held_out) in versions.items():
        marker = "o" if len(epochs) <= 20 else None
        (line,) = axes.plot(epochs, held_out, linewidth=2.4, marker=marker, markersize=4.5, label=name)
        axes.plot(epochs, training, linewidth=0.9, marker=marker, markersize=2, color=line.get_color())
    axes.set(xlabel="epoch", ylabel="top-1 error", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _finish(figure)


@picture
def responses(figure: Figure, versions: Mapping[str, Sequence[float]]) -> None:
    in_order, by_size = figure.subplots(1, 2, sharey=True)
    for name, deviations in versions.items():
        layers = range(1, len(deviations) + 1)
        in_order.plot(layers, deviations, ".-")
        by_size.plot(layers, sorted(deviations, reverse=True), ".-", label=name)
    in_order.set(xlabel="layer, in order", ylabel="standard deviation")
    by_size.set(xlabel="layer, sorted by response")
    _finish(figure)


def _finish(figure: Figure) -> None:
    figure.set_figheight(3.6)
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid()
    figure.axes[-1].legend()
