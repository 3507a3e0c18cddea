"""How each network is trained, as data. Times are shares of the run, so a recipe fits any `epochs`."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from cnnreg.converters.catalogue import Entry
from cnnreg.errors import UsageError, listing

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, lt=1)]
# A value for each convolution and linear layer in turn; the last one serves all that remain.
PerLayer = Annotated[tuple[Amount, ...], Meta(min_length=1)]


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    epochs: Count
    batch_size: Count
    chunk: Count = 32  # the most images in one forward pass; a larger batch accumulates its gradient
    hold_out: Annotated[float, Meta(gt=0, lt=1)] = 0.1  # of data that comes undivided
    keep: Literal["last", "best"] = "last"  # the best epoch has the highest balanced accuracy, held out
    keep_from: Share = 0.0  # no epoch that ends before this can be the best
    balance: bool = True  # whether a rare class counts as much as a common one
    # In logits: what balancing adds for a class of one image, and less for larger ones. A small class is
    # fitted more tightly than fresh images will follow. This brings its recall level with the others' in
    # LeNet on CIFAR-10, with 8 images beside classes of 100.
    margin: Amount = 2.0

    init: Literal["gaussian", "uniform", "glorot", "he", "he-out"] = "he"
    init_scale: PerLayer = (0.01,)  # the deviation of "gaussian", the bound of "uniform"
    init_bias: PerLayer = (0.0,)

    rate: Annotated[float, Meta(gt=0, le=1e30)]
    conv_rate: Amount = 1.0  # factors on `rate` for convolutions, and for the output layer
    output_rate: Amount = 1.0
    schedule: Literal["steps", "linear", "exponential", "cosine"] = "steps"
    milestones: tuple[Share, ...] = ()
    decay: Share = 0.1  # the factor at each milestone; in the other schedules, at the end
    warm_up: Share = 0.0  # how long the rate takes to climb from a tenth
    momentum: Share = 0.9
    final_momentum: Share | None = None  # reached half way

    weight_decay: Amount = 0.0
    dropout: Share | None = None  # None: as the network has it
    max_norm: PerLayer | None = None  # of each filter or unit
    max_filter_rms: Amount | None = None  # of each convolution's filters
    max_gradient: Amount | None = None  # its norm; ours, for deep networks without batch normalisation
    auxiliary_weight: Amount = 0.0

    input: Literal["mean-colour", "mean-image", "whitened"] = "mean-colour"
    levels: bool = False  # keep the range of 0 to 255, in place of unit variance
    crops: Literal["centre", "random", "area"] = "centre"
    sides: tuple[Count, Count] | None = None  # the range of short sides for "random"; None: the test scale
    min_area: Share = 0.08  # for "area"
    shift: Annotated[int, Meta(ge=0, le=64)] = 0  # pad by this much, then crop at random
    mirror: bool = False
    colour_noise: Amount = 0.0  # the deviation along the principal components of colour
    distortion: Share = 0.0  # of brightness, contrast and saturation

    def rate_at(self, progress: float) -> float:
        match self.schedule:
            case "steps":
                factor = self.decay ** sum(progress >= milestone for milestone in self.milestones)
            case "linear":
                factor = 1 - (1 - self.decay) * progress
            case "exponential":
                factor = self.decay**progress
            case "cosine":
                factor = self.decay + (1 - self.decay) * (1 + math.cos(math.pi * progress)) / 2
        if progress < self.warm_up:
            factor *= 0.1 + 0.9 * progress / self.warm_up
        return self.rate * factor

    def momentum_at(self, progress: float) -> float:
        final = self.momentum if self.final_momentum is None else self.final_momentum
        return self.momentum + (final - self.momentum) * min(1, 2 * progress)

    def identity(self) -> dict[str, object]:
        """The fields that tell runs apart. Those added since format 1 count only where they are changed."""
        usual = {"keep_from": 0.0, "balance": True, "margin": 2.0}.items()
        return dict(field for field in msgspec.structs.asdict(self).items() if field not in usual)

    def overridden(self, overrides: Mapping[str, object]) -> Recipe:
        """With some fields changed. Values may be text: "0.5", "0.3,0.6", "false", "none".

        A new batch size alone scales the rate with it.
        """
        changes = {field.replace("-", "_"): value for field, value in overrides.items()}
        fields = msgspec.structs.asdict(self)
        for field, value in changes.items():
            if field not in fields:
                raise UsageError(f"a recipe has no {field!r}; its fields are {listing(fields, len(fields))}")
            fields[field] = _parse(field, value) if isinstance(value, str) else value
        try:
            recipe = msgspec.convert(fields, Recipe, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"the recipe can't take that value: {error}") from None
        if "rate" in changes:
            return recipe
        return replace(recipe, rate=self.rate * min(1, recipe.batch_size / self.batch_size))


def _parse(field: str, text: str) -> object:
    if text.lower() == "none":
        return () if field == "milestones" else None
    is_list = field in ("init_scale", "init_bias", "milestones", "max_norm", "sides")
    return text.replace(",", " ").split() if is_list else text


def of_layer(values: tuple[float, ...], position: int) -> float:
    return values[min(position, len(values) - 1)]


# Where a paper lowers the rate "on plateaus", its steps are spread over the run.
_PLATEAUS = (0.33, 0.67, 0.89)

_LENET = Recipe(
    epochs=20,
    batch_size=128,
    chunk=128,
    rate=0.05,
    milestones=(0.25, 0.5, 0.7, 0.85),
    decay=0.4,
    warm_up=0.01,
)
_ALEXNET = Recipe(
    epochs=90,
    batch_size=128,
    init="gaussian",
    init_bias=(0, 0.1, 0, 0.1, 0.1, 0.1, 0.1, 0),  # with the paper's biases of 1, replicas fail to learn
    rate=0.01,
    milestones=_PLATEAUS,
    weight_decay=5e-4,
    input="mean-image",
    levels=True,
    crops="random",
    mirror=True,
    colour_noise=0.1,
)
_MAXOUT_MNIST = Recipe(
    epochs=250,
    batch_size=128,
    chunk=128,
    keep="best",
    init="glorot",  # from the paper's U(±0.005), the loss stays flat for hundreds of steps
    init_scale=(0.005,),
    rate=0.05,
    schedule="exponential",
    decay=0.02,
    momentum=0.5,
    final_momentum=0.7,
    max_norm=(0.9, 1.9365),
)
_MAXOUT_CIFAR = replace(
    _MAXOUT_MNIST,
    epochs=474,
    keep="last",
    init="uniform",
    init_scale=(0.01,),  # twice the paper's; Glorot's is too large for this rate
    rate=0.17,
    conv_rate=0.05,
    schedule="linear",
    decay=0.06,
    final_momentum=0.65,
    max_norm=(0.9, 1.9365, 1.9365, 1.9, 1.9365),
    input="whitened",
    shift=8,
    mirror=True,
)
_NIN = replace(
    _ALEXNET,
    epochs=22,
    batch_size=64,
    init="he",  # the authors' Gaussians all but silence the twelve layers
    init_bias=(0,) * 11 + (1,),  # a class map that starts below its ReLU never learns
    milestones=(0.44, 0.89),
    max_gradient=2,
    levels=False,
    colour_noise=0,
)
_NIN_CIFAR = Recipe(
    epochs=307,
    batch_size=128,
    chunk=128,
    init="gaussian",
    init_scale=(0.05,),
    init_bias=(0,) * 8 + (1,),
    rate=0.1,
    output_rate=0.1,
    milestones=(0.83,),
    warm_up=0.02,
    weight_decay=1e-4,
    input="whitened",
    shift=4,
    mirror=True,
)
_OVERFEAT = replace(
    _ALEXNET,
    init_bias=(0,),
    rate=0.05,
    milestones=(30 / 90, 50 / 90, 60 / 90, 70 / 90, 80 / 90),
    decay=0.5,
    momentum=0.6,
    weight_decay=1e-5,
    max_gradient=2,
    input="mean-colour",
    colour_noise=0,
)
_ZFNET = replace(_ALEXNET, epochs=70, init_bias=(0,), max_filter_rms=0.1, colour_noise=0)
_VGG = replace(
    _ALEXNET,
    epochs=74,
    batch_size=256,
    init="he-out",  # the paper's Gaussians shrink the signal at every layer
    init_bias=(0,),
    max_gradient=2,
    input="mean-colour",
    levels=False,
    sides=(256, 512),
)
_GOOGLENET = Recipe(
    epochs=60,
    batch_size=32,
    init="glorot",
    rate=0.01,
    schedule="linear",
    decay=0,
    weight_decay=2e-4,
    auxiliary_weight=0.3,
    crops="area",
    mirror=True,
    distortion=0.4,
)
_BN_INCEPTION = replace(
    _GOOGLENET,
    epochs=67,
    rate=0.045,
    schedule="exponential",
    decay=0.01,
    weight_decay=4e-5,
    auxiliary_weight=0,
    distortion=0.2,
)
_RESNET = Recipe(
    epochs=120,
    batch_size=256,
    rate=0.1,
    milestones=(0.25, 0.5, 0.75),
    weight_decay=1e-4,
    input="mean-image",
    crops="random",
    sides=(256, 480),
    mirror=True,
    colour_noise=0.1,
)
_RESNET_CIFAR = Recipe(
    epochs=164,
    batch_size=128,
    chunk=128,
    rate=0.1,
    milestones=(0.5, 0.75),
    weight_decay=1e-4,
    input="mean-image",
    shift=4,
    mirror=True,
)

_BY_FAMILY = {
    ("lenet", "mnist"): _LENET,
    ("alexnet", "imagenet"): _ALEXNET,
    ("maxout", "mnist"): _MAXOUT_MNIST,
    ("maxout", "cifar10"): _MAXOUT_CIFAR,
    ("nin", "imagenet"): _NIN,
    ("nin", "cifar10"): _NIN_CIFAR,
    ("overfeat", "imagenet"): _OVERFEAT,
    ("zfnet", "imagenet"): _ZFNET,
    ("vgg", "imagenet"): _VGG,
    ("googlenet", "imagenet"): _GOOGLENET,
    ("bn_inception", "imagenet"): _BN_INCEPTION,
    ("resnet", "imagenet"): _RESNET,
    ("resnet", "cifar10"): _RESNET_CIFAR,
}
_BY_NAME = {
    "googlenet-2014": replace(_GOOGLENET, levels=True, max_gradient=2),
    "vgg11-lrn": replace(_VGG, init="glorot", levels=True),  # LRN's constants assume levels
    **{f"vgg{depth}-bn": replace(_VGG, max_gradient=None) for depth in (11, 13, 16, 19)},
    **dict.fromkeys(
        ("resnet110-cifar", "resnet1202-cifar", "plain110-cifar"), replace(_RESNET_CIFAR, warm_up=0.01)
    ),
}

# No mirrors: the user's classes may be "left" and "right".
_FINE_TUNING = Recipe(
    epochs=10,
    batch_size=32,
    hold_out=0.2,
    keep="best",
    rate=0.002,
    output_rate=5,
    schedule="cosine",
    decay=0,
    warm_up=0.1,
    weight_decay=1e-4,
    crops="area",
    min_area=0.35,
)
_FROZEN = Recipe(
    epochs=40,
    batch_size=64,
    chunk=64,
    hold_out=0.2,
    keep="best",
    keep_from=0.5,  # at a high rate the layer swings widely, and a small holdout would pick a lucky swing
    margin=5,  # fixed features are fitted more tightly still; chosen on ResNet-18's
    rate=0.1,
    schedule="cosine",
    decay=0,
)


def from_scratch(entry: Entry) -> Recipe:
    return _BY_NAME.get(entry.name) or _BY_FAMILY[entry.family, entry.data_set]


def frozen(images: int) -> Recipe:
    """Fewer images get more weight decay, as under a fixed prior on the weights."""
    return replace(_FROZEN, weight_decay=min(max(4 / images, 1e-3), 1e-2))


def fine_tuning(entry: Entry) -> Recipe:
    return _FINE_TUNING if entry.data_set == "imagenet" else replace(_FINE_TUNING, crops="centre")
