"""What a config.json beside a weights file says about a network of the catalogue."""

from collections.abc import Callable
from pathlib import Path

from cnnreg.converters.catalogue import Entry
from cnnreg.converters.configs import Config, read_config
from cnnreg.errors import InputError

# A file of one of these names is the one that the config describes.
_OWN_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Of timm's `model_args`: those that leave the layers as they are, and those that do so at one value.
_HARMLESS_ARGUMENTS = {"num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_USUAL_ARGUMENTS = {"global_pool": "avg", "in_chans": 3, "output_stride": 32}


def config_for(entry: Entry, weights: Path, remark: Callable[[str], None]) -> Config | None:
    """The config beside `weights`, if there is one that describes this network."""
    try:
        config = read_config(weights.parent)
        if config and not _describes(config, entry):
            raise InputError(
                f"{config.path} describes a variant of {config.framework}'s {config.architecture} that "
                f"is not our {entry.name}: use `cnnreg import {weights.parent}`"
            )
    except InputError as error:
        if weights.name in _OWN_WEIGHTS:
            raise
        remark(f"The config beside the weights is not used. {error}")
        return None
    return config


def network_options(config: Config, entry: Entry) -> dict[str, str]:
    """The catalogue's options that the config calls for."""
    strides_first = config.settings.get("downsample_in_bottleneck") and "stride-on" in entry.defaults
    return {"stride-on": "1x1"} if strides_first else {}


def _describes(config: Config, entry: Entry) -> bool:
    """Whether the config is this very network's. A variant with another activation would load too."""
    settings = config.settings
    if config.framework == "timm":
        arguments = {"global_pool": settings.get("global_pool", "avg")} | (settings.get("model_args") or {})
        variant = any(
            name not in _HARMLESS_ARGUMENTS and (name, value) not in _USUAL_ARGUMENTS.items()
            for name, value in arguments.items()
        )
        return config.architecture.replace("_", "-") == entry.name and not variant
    plain = settings.get("hidden_act", "relu") == "relu" and not settings.get("downsample_in_first_stage")
    return config.architecture == entry.family == "resnet" and plain
