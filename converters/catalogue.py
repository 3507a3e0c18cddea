"""The names and facts of the networks. Nothing here imports torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from cnnreg.converters.published import PUBLISHED, PublishedFile
from cnnreg.errors import NotFoundError, UsageError, listing
from cnnreg.registry.manifest import Preprocessing

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

OPTIONS = {"shortcut": ("A", "B", "C"), "stride-on": ("3x3", "1x1")}
# An option of every network, with no default: the widths of layers added before its output, as "512,128".
HIDDEN = "hidden"

DataSet = Literal["imagenet", "cifar10", "mnist"]


@dataclass(frozen=True)
class Entry:
    name: str
    family: str  # a module of `networks`
    paper: str
    parameters: int  # with the data set's classes and the default options, less auxiliary heads
    data_set: DataSet  # what the paper's network classifies
    preprocessing: Preprocessing
    scales: tuple[int, ...]  # the short sides of `multi-scale`
    defaults: Mapping[str, str] = field(default_factory=dict)  # of the OPTIONS that it takes

    @property
    def classes(self) -> int:
        return 1000 if self.data_set == "imagenet" else 10

    @property
    def published(self) -> tuple[PublishedFile, ...]:
        return PUBLISHED.get(self.name, ())

    def options(self, chosen: Mapping[str, str] | None = None) -> dict[str, str]:
        """Every option that this network takes: as chosen, else its default."""
        for option, value in (chosen or {}).items():
            if option == HIDDEN:
                if not re.fullmatch(r"[1-9]\d{0,4}(,[1-9]\d{0,4}){0,7}", value):
                    raise UsageError(f"--hidden takes layers' widths, such as 256 or 512,128, not {value!r}")
                continue
            if option not in self.defaults:
                takers = listing(entry.name for entry in CATALOGUE.values() if option in entry.defaults)
                raise UsageError(f"{self.name} has no --{option}; the networks that do: {takers}")
            if value not in OPTIONS[option]:
                raise UsageError(f"--{option} is one of {listing(OPTIONS[option])}, not {value!r}")
        return {**self.defaults, **(chosen or {})}


def _imagenet(
    crop: int, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD
) -> Preprocessing:
    return Preprocessing(resize=256, crop=crop, mean=mean, std=std)


def _levels(crop: int) -> Preprocessing:
    """Centred pixels that keep their 0–255 range, which the constants of LRN assume."""
    return _imagenet(crop, std=(1 / 255,) * 3)


def _mnist(crop: int) -> Preprocessing:
    return Preprocessing(resize=crop, crop=crop, mean=(0.1307,), std=(0.3081,))


_STANDARD = _imagenet(224)
# torchvision's ImageNet normalisation followed by its `transform_input` comes to this.
_SYMMETRIC = _imagenet(224, mean=(0.5,) * 3, std=(0.5,) * 3)
_CIFAR = Preprocessing(resize=32, crop=32, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))

_PAPERS = {
    "lenet": "LeCun et al. 1998",
    "alexnet": "Krizhevsky et al. 2012",
    "maxout": "Goodfellow et al. 2013",
    "nin": "Lin et al. 2013",
    "overfeat": "Sermanet et al. 2013",
    "zfnet": "Zeiler and Fergus 2013",
    "vgg": "Simonyan and Zisserman 2014",
    "googlenet": "Szegedy et al. 2014",
    "bn_inception": "Ioffe and Szegedy 2015",
    "resnet": "He et al. 2015",
}
_PAPER_SCALES = {
    "overfeat": (245, 281, 317, 389, 425, 461),
    "vgg": (256, 384, 512),
    "googlenet": (256, 288, 320, 352),
    "bn_inception": (256, 288, 320, 352),
    "resnet": (224, 256, 384, 480, 640),
}


def _entry(
    data_set: DataSet,
    name: str,
    family: str,
    parameters: int,
    preprocessing: Preprocessing,
    defaults: Mapping[str, str] | None = None,
) -> Entry:
    # Where the paper tests at one scale, `multi-scale` stays near the scale of training.
    crop = preprocessing.crop
    if data_set == "imagenet":
        scales = _PAPER_SCALES.get(family, (crop, 256, 288))
    else:
        scales = (crop, crop + 4, crop + 8)
    return Entry(name, family, _PAPERS[family], parameters, data_set, preprocessing, scales, defaults or {})


_BASIC = {"shortcut": "B"}
_BOTTLENECK = {"shortcut": "B", "stride-on": "3x3"}
_CIFAR_PARAMETERS = {20: 269_722, 32: 464_154, 44: 658_586, 56: 853_018, 110: 1_727_962, 1202: 19_421_274}

CATALOGUE = {
    entry.name: entry
    for entry in (
        _entry("mnist", "lenet", "lenet", 81_194, _mnist(32)),
        _entry("mnist", "lenet5", "lenet", 61_706, _mnist(32)),
        _entry("imagenet", "alexnet", "alexnet", 61_100_840, _STANDARD),
        _entry("imagenet", "alexnet-2012", "alexnet", 60_965_224, _levels(227)),
        _entry("mnist", "maxout-mnist", "maxout", 418_714, _mnist(28)),
        _entry("cifar10", "maxout-cifar", "maxout", 16_247_830, _CIFAR),
        _entry("imagenet", "nin", "nin", 7_595_176, _STANDARD),
        _entry("cifar10", "nin-cifar", "nin", 966_986, _CIFAR),
        _entry("imagenet", "overfeat-fast", "overfeat", 145_920_872, _imagenet(231)),
        _entry("imagenet", "overfeat-accurate", "overfeat", 144_656_488, _imagenet(221)),
        _entry("imagenet", "zfnet", "zfnet", 62_357_608, _levels(224)),
        _entry("imagenet", "vgg11", "vgg", 132_863_336, _STANDARD),
        _entry("imagenet", "vgg11-lrn", "vgg", 132_863_336, _levels(224)),
        _entry("imagenet", "vgg13", "vgg", 133_047_848, _STANDARD),
        _entry("imagenet", "vgg16c", "vgg", 133_638_952, _STANDARD),
        _entry("imagenet", "vgg16", "vgg", 138_357_544, _STANDARD),
        _entry("imagenet", "vgg19", "vgg", 143_667_240, _STANDARD),
        _entry("imagenet", "vgg11-bn", "vgg", 132_868_840, _STANDARD),
        _entry("imagenet", "vgg13-bn", "vgg", 133_053_736, _STANDARD),
        _entry("imagenet", "vgg16-bn", "vgg", 138_365_992, _STANDARD),
        _entry("imagenet", "vgg19-bn", "vgg", 143_678_248, _STANDARD),
        _entry("imagenet", "googlenet", "googlenet", 6_624_904, _SYMMETRIC),
        _entry("imagenet", "googlenet-2014", "googlenet", 6_998_552, _levels(224)),
        _entry("imagenet", "bn-inception", "bn_inception", 11_285_224, _STANDARD),
        _entry("imagenet", "resnet18", "resnet", 11_689_512, _STANDARD, _BASIC),
        _entry("imagenet", "resnet34", "resnet", 21_797_672, _STANDARD, _BASIC),
        _entry("imagenet", "resnet50", "resnet", 25_557_032, _STANDARD, _BOTTLENECK),
        _entry("imagenet", "resnet101", "resnet", 44_549_160, _STANDARD, _BOTTLENECK),
        _entry("imagenet", "resnet152", "resnet", 60_192_808, _STANDARD, _BOTTLENECK),
        _entry("imagenet", "plain18", "resnet", 11_515_688, _STANDARD),
        _entry("imagenet", "plain34", "resnet", 21_623_848, _STANDARD),
        *(
            _entry("cifar10", f"resnet{depth}-cifar", "resnet", parameters, _CIFAR, {"shortcut": "A"})
            for depth, parameters in _CIFAR_PARAMETERS.items()
        ),
        *(
            _entry("cifar10", f"plain{depth}-cifar", "resnet", _CIFAR_PARAMETERS[depth], _CIFAR)
            for depth in (20, 32, 44, 56, 110)
        ),
    )
}


def lookup(name: str) -> Entry:
    if name not in CATALOGUE:
        raise NotFoundError(f"there is no network {name!r}; there are {listing(CATALOGUE, len(CATALOGUE))}")
    return CATALOGUE[name]
