"""The options with which `import` and `export` are told a model's preprocessing and activation."""

import re
from collections.abc import Callable
from typing import Any

import click

from cnnreg.cli.options import option


def choice(*choices: object) -> click.Choice[object]:
    return click.Choice(choices, case_sensitive=False)


def _numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    try:
        return tuple(map(float, text.strip("[]() ").replace(",", " ").split())) if text else None
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, such as 0.485,0.456,0.406") from None


def _size(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"([1-9]\d{0,8})(?: *[xX×, ] *([1-9]\d{0,8}))?", text.strip("[]() "))):
        raise click.BadParameter(f"{text!r} is not a size, such as 224 or 256x192")
    return (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])


def _colour(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if (levels := _numbers(context, parameter, text)) is None:
        return None
    if len(levels) not in (1, 3) or not all(level in range(256) for level in levels):
        raise click.BadParameter("give one level from 0 to 255, or three")
    return tuple(map(int, levels)) * (3 // len(levels))


_OPTIONS: tuple[Callable[[Any], Any], ...] = (
    option(
        "--preset", type=choice("torchvision", "caffe", "inception"), help="Usual values for the next four."
    ),
    option("--channels", type=choice("rgb", "bgr"), help="The order of the model's colour channels."),
    option("--range", type=choice(1, 255), help="The level of white, before --mean and --std."),
    option(
        "--mean",
        metavar="M[,M,M]",
        callback=_numbers,
        help="Subtracted from the levels, in the model's order.",
    ),
    option("--std", metavar="S[,S,S]", callback=_numbers, help="What they are then divided by."),
    option("--crop", metavar="SIDE|HxW", callback=_size, help="The size of the model's input."),
    option(
        "--resize",
        metavar="SIDE|HxW",
        callback=_size,
        help="The size to cut crops from. As in torchvision, one number is the short side and two squash.",
    ),
    option(
        "--fit", type=choice("crop", "squash", "pad"), help="How an image of another shape is made to fit."
    ),
    option("--fill", metavar="LEVEL|R,G,B", callback=_colour, help="The colour of --fit pad's padding."),
    option(
        "--interpolation",
        type=choice("bilinear", "bicubic", "lanczos", "nearest"),
        help="The filter that resizes.",
    ),
    option(
        "--colours",
        type=choice("srgb", "stored"),
        help="`stored` ignores colour profiles and transparency, as Pillow's convert('RGB') does.",
    ),
    option(
        "--activation",
        type=choice("softmax", "sigmoid"),
        help="What turns the logits into scores; `sigmoid` is for independent labels.",
    ),
)


def preprocessing_options[Command: Callable[..., Any]](command: Command) -> Command:
    """The command gets `activation`, and the rest under the names of `PreprocessingOptions`."""
    for add_to in reversed(_OPTIONS):
        command = add_to(command)
    return command
