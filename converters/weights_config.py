"""What a config.json beside a weights file says about a network of the catalogue."""

from collections.abc import Callable
from pathlib import Path

from cnnreg.converters.catalogue import Entry
from cnnreg.converters.configs import Config, read_config
from cnnreg.errors import InputError

# A file of one of these names is the one that the config describes.
_OWN_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def config_for(entry: Entry, weights: Path, remark: Callable[[str], None]) -> Config | None:
    """The config beside `weights`, if there is one that describes this network."""
    try:
        config = read_config(weights.parent)
        if config and not _describes(config, entry):
            raise InputError(
                f"{config.path} describes {config.framework}'s {config.architecture}, not "
                f"our {entry.name}: use `cnnreg import {weights.parent}`"
            )
    except InputError as error:
        if weights.name in _OWN_WEIGHTS:
            raise
        remark(f"The config beside the weights is not used. {error}")
        return None
    return config


def network_options(config: Config, entry: Entry) -> dict[str, str]:
    strides_first = config.settings.get("downsample_in_bottleneck") and "stride-on" in entry.defaults
    return {"stride-on": "1x1"} if strides_first else {}


def _describes(config: Config, entry: Entry) -> bool:
    """Variants such as a ResNet with another activation have the same weights' shapes, and so would load."""
    settings = config.settings
    if config.framework == "timm":
        arguments = settings.get("model_args", {}).keys() - {"num_classes", "drop_rate", "drop_path_rate"}
        pooling = settings.get("global_pool", "avg")
        return config.architecture.replace("_", "-") == entry.name and pooling == "avg" and not arguments
    plain = settings.get("hidden_act", "relu") == "relu" and not settings.get("downsample_in_first_stage")
    return config.architecture == entry.family == "resnet" and plain
